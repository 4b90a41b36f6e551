<!-- The ball of D4RL's maze2d. The walls are added from a map. -->
<mujoco model="maze2d">
  <option timestep="0.01" gravity="0 0 0" iterations="20"/>
  <default>
    <geom condim="1" margin="0.002"/>
    <joint type="slide" damping="1"/>
    <motor gear="100" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <!-- Walls stand at their cell's index plus 1, so observed positions are 0.2 off the cells' centres. -->
    <body pos="1.2 1.2 0">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <geom size="0.1" rgba="0.2 0.7 0.3 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x"/>
    <motor joint="y"/>
  </actuator>
</mujoco>
