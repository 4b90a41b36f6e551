import getpass
import os
import shutil
import socket
import subprocess

import pytest
from support import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm_cluster(tmp_path_factory, monkeypatch):
    """Start a one-node Slurm cluster on loopback."""
    pytest.importorskip("submitit")
    if not (shutil.which("slurmctld") and shutil.which("slurmd") and os.geteuid() == 0):
        pytest.skip("needs slurmctld and slurmd, and root to start them")
    directory, host, user = (
        tmp_path_factory.mktemp("slurm"),
        socket.gethostname().split(".")[0],
        getpass.getuser(),
    )
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={find_free_port()}
        SlurmdPort={find_free_port()}
        SlurmUser={user}
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        JobRequeue=0
        KillWait=2
        MailProg=/bin/true
        StateSaveLocation={directory}
        SlurmdSpoolDir={directory}/spool
        SlurmctldPidFile={directory}/slurmctld.pid
        SlurmdPidFile={directory}/slurmd.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
        PartitionName=test Nodes={host} Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo --noheader --format=%T"))
        yield
        subprocess.run(["scancel", "--signal=KILL", "--full", f"--user={user}"], check=False)
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
