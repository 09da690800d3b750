"""A user's own energy. Stored pickles refer to it by this module's name, so it must stay here."""

from flax import nnx

import mvh


class Wings(mvh.Energy):
    def __init__(self, views, *, rngs, n_hidden=2):
        self.visible = views
        self.hidden = {"shared": mvh.Bernoulli(n_hidden)}
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.wings = nnx.Dict({name: mvh.Coupling(f, self.hidden["shared"], rngs=rngs) for name, f in views.items()})

    def energy(self, s):
        own = sum(self.own[name](s[name]) for name in self.blocks)
        return own + sum(self.wings[name](s[name], s["shared"]) for name in self.visible)
