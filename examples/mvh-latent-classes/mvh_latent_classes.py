from flax import nnx

import mvh


class LatentClasses(mvh.Energy):
    """Each row belongs to one hidden class, given which all its columns are independent."""

    def __init__(self, views, *, rngs, n_classes=8):
        unit = mvh.Categorical(1, classes=n_classes)
        self.visible, self.hidden = views, {"hidden": unit}
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.link = nnx.Dict({name: mvh.Coupling(family, unit, rngs=rngs) for name, family in views.items()})

    def energy(self, s):
        own = sum(self.own[name](s[name]) for name in self.blocks)
        return own + sum(self.link[name](s[name], s["hidden"]) for name in self.visible)
