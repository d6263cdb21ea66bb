"""The methods of `Group` that change or report its ranks and its memory."""

from collections.abc import Iterable

from torch import Tensor

from ._endpoint import Endpoint


class Membership:
    _endpoint: Endpoint

    def suspend(self) -> None:
        """Collective. Frees the group's GPU memory and connections until `resume()`.

        Tensors in the arena, such as received rows, lose their contents and must not be accessed
        meanwhile. Neither may the group's CUDA graphs run.
        """
        self._endpoint.suspend()

    def resume(self) -> None:
        """Collective. Allocates the memory at the same addresses, so CUDA graphs stay valid."""
        self._endpoint.resume()

    def set_mask(self, masked: Iterable[int] = ()) -> None:
        """Makes these the masked ranks of an elastic group, from the next call or replay on.

        All other ranks call this before that same call. It also recovers from a fatal error.
        Tensors and CUDA graphs stay valid, but routes do not.
        """
        self._endpoint.set_mask(masked)

    def get_masked_ranks(self) -> list[int]:
        """Of an elastic group. Waits for no call."""
        return self._endpoint.get_masked_ranks()

    def copy_mask(self, out: Tensor) -> None:
        """Writes 1 for each masked rank to `[ranks]` int32, in stream order; can be captured."""
        self._endpoint.copy_mask("out", out)

    def get_id(self) -> bytes:
        """For `Group.join`. It contains a secret, and is valid while this rank is a member."""
        return self._endpoint.get_id()

    def admit(self, ranks: Iterable[int]) -> None:
        """Collective among the unmasked ranks. Waits for a `Group.join` as each of `ranks`.

        Tensors and CUDA graphs stay valid, but routes do not.
        """
        self._endpoint.admit(ranks)

    def find_failed(self) -> list[int]:
        """The ranks that are masked, have exited, or do not call this within twice the timeout."""
        return self._endpoint.find_failed()
