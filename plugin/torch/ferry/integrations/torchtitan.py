"""Ferry as a token dispatcher of torchtitan."""

from dataclasses import dataclass, field
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.models.common.moe.token_dispatcher import (
    BaseEPTokenDispatcher,
    EPDispatchMetadata,
    LocalTokenDispatcher,
    _ep_process_group,
)

from ..group import Group, Route, get_group


class FerryTokenDispatcher(BaseEPTokenDispatcher):  # type: ignore[misc]
    """For `TokenDispatcherTransform`. Without expert parallelism it is the local dispatcher."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):  # type: ignore[misc]
        pad_multiple: int = 1  # rows of each expert, for quantised grouped GEMMs
        group_options: dict[str, Any] = field(default_factory=dict)  # of `ferry.Group`

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pad_multiple, self._group_options = config.pad_multiple, config.group_options
        self._group: Group | None = None

    def init_buffer(self) -> None:
        if (ranks := _ep_process_group()) is not None:
            self._group = get_group(ranks, **self._group_options)
        elif self.pad_multiple != 1:
            raise ValueError(f"pad_multiple is {self.pad_multiple}, which needs expert parallelism")

    def dispatch(
        self, x: Tensor, scores: Tensor, indices: Tensor, routing_map: Tensor
    ) -> tuple[Tensor, Tensor, object]:
        if self._group is None:
            self.init_buffer()
        if (group := self._group) is None:
            return LocalTokenDispatcher.dispatch(self, x, scores, indices, routing_map)  # type: ignore[no-any-return]

        # A region returns only tensors. A recomputation that skips it skips the combine too.
        routes: list[Route] = []

        def dispatch_tokens(x: Tensor, scores: Tensor, indices: Tensor) -> tuple[Any, ...]:
            received = group.dispatch(
                x, indices, scores, experts=self.num_experts, alignment=self.pad_multiple
            )
            routes.append(received.route)
            return received.rows, received.offsets.diff(), received.weights

        rows, row_counts, row_scores = remat.region(
            dispatch_tokens,
            self.remat_region_name("ep_communication.dispatch"),
            recompute=self.remat_should_recompute("ep_communication"),
        )(x, scores, indices)
        remat.recompute_needs_tensor(row_counts)
        # The experts apply the scores, so the backward pass does not need their output.
        return rows, row_counts, EPDispatchMetadata(state=routes, scores_R=row_scores)

    def combine(self, rows: Tensor, metadata: Any, x: Tensor) -> Any:
        if (group := self._group) is None:
            return LocalTokenDispatcher.combine(self, rows, metadata, x)
        return remat.region(
            lambda rows: group.combine(rows, metadata.state[0], weighted=False),
            self.remat_region_name("ep_communication.combine"),
            recompute=False,
        )(rows)
