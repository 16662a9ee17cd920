"""The deep family (Lillicrap et al. 2016): replay, target networks and minibatch updates."""
