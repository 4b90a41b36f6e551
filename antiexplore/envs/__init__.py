"""The environments in which policies are evaluated. Importing this package registers them with gymnasium.

Minari datasets store entry points such as `antiexplore.envs.locomotion:Hopper`, so the module and class name
of every environment and wrapper here is part of a stored format.
"""

from antiexplore.envs.registration import register_tasks

register_tasks()
