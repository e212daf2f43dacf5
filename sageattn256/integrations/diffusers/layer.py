"""One attention layer's way to the router."""

from torch.compiler import is_dynamo_compiling

from ...profile import Profile
from ...router import Request, Router
from ...stats import LEFT
from .scope import Attend

BYPASSED = "the layer uses FlexAttention or another kernel, not torch's attention function"


class Layer(Attend):
    """Routes calls under the layer's name, at the precision that a profile gives it."""

    def __init__(self, name: str, router: Router, profile: Profile | None) -> None:
        self._usual = Request() if profile is None else Request(*profile.choice(name))
        self._stats = router.stats
        super().__init__(name, router.serve, self._usual)

    @property
    def label(self) -> str:
        return self.family if is_dynamo_compiling() else self.name

    def enter_step(self, why_exact: str | None) -> None:
        self.request = self._usual if why_exact is None else Request(keep_exact=why_exact)

    def missed(self) -> None:
        self._stats.count(self.label, LEFT, BYPASSED)
