"""Embedding tables whose rows are brought up to date only when something reads them."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from olu.torch import _compat
from olu.torch.engine.atomic import Atomic
from olu.torch.parameters import is_small

if TYPE_CHECKING:
    from olu.torch.sparse.history import History

ATOMIC = Atomic()
"""Held while any lazy table is read or stepped."""

# A compiled lookup reads raw memory, so it takes its ids from this operator, which we do see.
_library = torch.library.Library("olu", "FRAGMENT")
_library.define("look_up(Tensor table, Tensor ids) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_library.impl("look_up", lambda table, ids: ids.clone(), "CompositeExplicitAutograd")
_look_up = torch.ops.olu.look_up.default

# These read only some rows. Where their arguments have the table, and where the ids.
_LOOKUPS: dict[Callable, tuple[int, int]] = {
    nn.functional.embedding: (1, 0),
    nn.functional.embedding_bag: (1, 0),
    _compat.BAG_BACKWARD: (1, 2),
    _look_up: (0, 1),
}

# These read no value. Everything else brings the whole table up to date first.
_FREE = frozenset(
    """shape dtype device layout ndim names grad _grad grad_dtype grad_fn requires_grad is_leaf
    retains_grad is_sparse is_cuda is_cpu is_meta is_nested is_quantized itemsize nbytes _version
    _backward_hooks output_nr size dim ndimension numel nelement stride storage_offset element_size
    is_contiguous is_floating_point is_complex get_device requires_grad_ register_hook
    register_post_accumulate_grad_hook backward __len__""".split()  # noqa: SIM905
)


class LazyTensor(torch.Tensor):
    """A tensor whose rows may be behind. Any torch function catches them up before it reads."""

    lazy_history: "History | None" = None

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _name(func) not in _FREE:
            is_lookup = func is nn.functional.embedding or func is nn.functional.embedding_bag
            if not (is_lookup and torch.compiler.is_dynamo_compiling()):
                return _read(func, *args, **kwargs)
            with _compat.plain_tensors():
                args = (_look_up(args[1], args[0]), *args[1:])
        with _compat.plain_tensors():
            return func(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lazy_history"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.clone()


class LazyParameter(nn.Parameter, LazyTensor):
    """The weight of a table that `lazy_embeddings` was called on. It is saved as a `Parameter`."""

    __torch_function__ = vars(LazyTensor)["__torch_function__"]  # `Parameter` turns it off


def lazy_embeddings(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Make steps on the model's `sparse=True` embeddings cost only the rows that they touch.

    The result stays that of the dense optimizer: a row makes up for the steps that it missed just
    before anything reads it. Where that is inexact or slower, a step takes the full pass instead.

    >>> import olu, torch
    >>> table = torch.nn.Embedding(100_000, 8, sparse=True)
    >>> optimizer = olu.torch.AdamW(table.parameters(), lr=0.1, weight_decay=0.0)
    >>> olu.torch.lazy_embeddings(table, optimizer)
    >>> before = table.weight[7].clone()
    >>> for row in (7, 8):
    ...     table(torch.tensor([row])).sum().backward()
    ...     optimizer.step()
    ...     optimizer.zero_grad()
    >>> round((before - table.weight[7]).mean().item(), 3)  # momentum moved it in step 2 too
    0.167
    """
    if not hasattr(optimizer, "learner"):
        raise TypeError(f"lazy_embeddings needs an olu.torch optimizer, not {type(optimizer)}")
    trained = {param for group in optimizer.param_groups for param in group["params"]}
    tables = [
        module
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if module.weight in trained
    ]
    if not tables:
        warnings.warn("the optimizer trains no embedding with sparse=True here", stacklevel=2)
    _compat.claim_dispatch_key(_read)
    for table in (table for table in tables if not is_small(table.weight)):
        if type(table.weight) is nn.Parameter:  # in place, so that references taken earlier follow
            table.weight.__class__ = LazyParameter


def catch_up(value: Any) -> None:
    """Bring every row of a tensor up to date, if it is lazy."""
    if isinstance(value, LazyTensor) and (history := value.lazy_history):
        history.catch_up_all()


@_compat.uncompiled
def _read(func: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function or an operator, after catching up the rows that it may read."""
    with ATOMIC.lock, _compat.plain_tensors(), _compat.not_intercepted():
        table, ids = _LOOKUPS.get(func, (-1, -1))
        if table >= 0 and (history := getattr(args[table], "lazy_history", None)):
            history.look_up(args[ids])
        for value in _compat.tree_leaves(
            ([arg for at, arg in enumerate(args) if at != table], kwargs)
        ):
            catch_up(value)
        result = func(*args, **kwargs)
    if func is torch.Tensor.detach and _is_making_a_parameter():
        result.__class__ = type(args[0])  # `nn.Parameter(table)` insists that the type stays
    return result


def _name(func: Any) -> str:
    """Of a function, or of the attribute that it gets or sets."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "")
    return name


def _is_making_a_parameter() -> bool:
    frame = inspect.currentframe()
    for _ in range(8):
        if frame is None or frame.f_code is nn.Parameter.__new__.__code__:
            return frame is not None
        frame = frame.f_back
    return False
