"""vLLM's model runner, with our sampler, and several decode steps for each turn of the scheduler.

vLLM prepares and runs the first step as always. If the batch only decodes, `decode` goes on from there.
N requests, K steps.
"""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import LogprobsTensors, RoutedExpertsLists, SamplerOutput
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from mcore_rl.inference.vllm.decode import DecodeInputs, decode, distinct
from mcore_rl.inference.vllm.environment import DECODE_STEPS
from mcore_rl.kernels.sampling import sample

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner as Base
else:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Base

BACKENDS = ("FLASH_ATTN", "FLASH_ATTN_MLA", "CPU_ATTN", "GDN_ATTN", "MAMBA2_ATTN", "SHORT_CONV_ATTN")
"""Those that read all that changes between decode steps from the device. Others plan each step on the host."""


class MultiStepRunner(Base):
    @cached_property
    def unfit_backends(self) -> list[str]:
        return sorted({group.backend.get_name() for group in self._attn_group_iterator()} - set(BACKENDS))

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.model_config.seed)  # the same on every TP rank, each of which samples

    def _model_forward(self, **arguments: Any) -> Any:
        self._arguments, self._context = arguments, get_forward_context()
        return super()._model_forward(**arguments)

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._routes: RoutedExpertsLists | None = None
        self._only_decodes = self.execute_model_state is not None and (
            self.execute_model_state.scheduler_output.total_num_scheduled_tokens == self.input_batch.num_reqs
        )
        output = super().sample_tokens(grammar_output)
        if self._routes is not None:
            output.routed_experts = self._routes
        return output

    def _sample(self, logits: Tensor, _: None) -> SamplerOutput:
        requests = [self.requests[name] for name in self.input_batch.req_ids]
        room = self._room(requests)
        draw = self._sampler_for(requests, room.max())
        if room.max() == 1:
            tokens, logprobs = (column[:, None] for column in draw(logits, 0))
        else:
            tokens, logprobs = self._decode(logits, draw, requests, room)
        ids = tokens.reshape(-1, 1)
        return SamplerOutput(tokens, LogprobsTensors(ids, logprobs.reshape(-1, 1), torch.ones_like(ids[:, 0])))

    def _dummy_sampler_run(self, hidden_states: Tensor) -> Tensor:
        """At the start, this compiles the sampler and shows its memory."""
        logits, ones = self.model.compute_logits(hidden_states), torch.ones(len(hidden_states), device=self.device)
        return sample(logits, ones, ones.double() / 2)[0]

    def _room(self, requests: list[Any]) -> np.ndarray:
        """Returns the steps [N] that each request may take now."""
        count = len(requests)
        done = np.array([len(request.output_token_ids) for request in requests])
        prefills = not self._only_decodes or not done.all() or self.discard_request_mask.np[:count].any()
        if prefills or self.unfit_backends:
            return np.ones(count, int)
        positions = self.input_batch.num_computed_tokens_cpu[:count]
        room = np.array([request.sampling_params.max_tokens for request in requests]) - done
        room = np.minimum(room, self.max_model_len - 1 - positions)
        for group in self.kv_cache_config.kv_cache_groups if self.cache_config.enable_prefix_caching else ():
            # The prefix cache takes a block's recurrent state for that at the block's end, so it must not run past it.
            if isinstance(spec := group.kv_cache_spec, MambaSpec):
                room = np.minimum(room, spec.block_size - positions % spec.block_size)
        return room.clip(1, int(os.environ[DECODE_STEPS]))

    def _sampler_for(self, requests: list[Any], steps: int) -> Callable[[Tensor, int], tuple[Tensor, Tensor]]:
        settings = [request.sampling_params for request in requests]
        uniforms = self._random.random((steps, len(requests)))
        for row, (request, own) in enumerate(zip(requests, settings, strict=True)):
            if own.seed is not None:  # its n-th token takes its n-th number, however the steps are batched
                stream = np.random.PCG64(own.seed % 2**64).advance(len(request.output_token_ids))
                uniforms[:, row] = np.random.Generator(stream).random(steps)
        uniform = self._to_device(uniforms)
        temperature = self._to_device(np.array([own.temperature for own in settings], np.float32))
        metadata, biased = self.input_batch.sampling_metadata, any(own.logit_bias for own in settings)

        def draw(logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
            if biased:
                logits = self.sampler.apply_logits_processors(logits.float(), metadata, predict_bonus_token=False)
            if metadata.top_k is None and metadata.top_p is None:
                return sample(logits, temperature, uniform[step])
            tempered = logits.float() / temperature.masked_fill(temperature == 0, 1)[:, None]
            return sample(
                apply_top_k_top_p(tempered, metadata.top_k, metadata.top_p), temperature.sign(), uniform[step]
            )

        return draw

    def _decode(self, logits: Tensor, draw: Any, requests: list[Any], room: np.ndarray) -> tuple[Tensor, Tensor]:
        count, steps, routes = len(requests), np.arange(room.max())[:, None], []
        positions = self.input_batch.num_computed_tokens_cpu[:count] + np.minimum(steps, room - 1)
        slots = {
            index: self._slots(index, positions)
            for index, group in enumerate(self.kv_cache_config.kv_cache_groups)
            if isinstance(group.kv_cache_spec, AttentionSpec)
        }
        stops = [request.sampling_params.stop_token_ids for request in requests]
        width = max(map(len, stops))
        padded = np.array([own + [-1] * (width - len(own)) for own in stops], np.int32)

        def forward() -> Tensor:
            self._context.moe_layer_index = 0  # a MoE layer finds its weights by counting the calls
            with override_forward_context(self._context):
                return self.model.compute_logits(self.model(**self._arguments)[:count])

        def draw_and_keep_routes(logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
            if self.routed_experts_initialized:
                routes.append(self.routed_experts_capturer.get_device_buffer()[:count].clone())
            return draw(logits, step)

        inputs, allowed = self._inputs(count, len(steps), slots), self._to_device(steps < room)
        tokens, logprobs = decode(logits, forward, draw_and_keep_routes, inputs, allowed, self._to_device(padded))
        if routes:
            kept, own_slots = tokens.numpy() >= 0, slots[self.routed_experts_attn_gid][: len(routes)].T
            self._routes = RoutedExpertsLists(torch.stack(routes, 1).cpu().numpy()[kept], own_slots[kept])
        return tokens, logprobs

    def _slots(self, group: int, positions: np.ndarray) -> np.ndarray:
        """Returns the places in the KV cache of the tokens at `positions` [K, N]."""
        table = self.input_batch.block_table[group]
        blocks = table.block_table.np[np.arange(positions.shape[1]), positions // table.block_size]
        return blocks.astype(np.int64) * table.block_size + positions % table.block_size

    def _inputs(self, count: int, steps: int, slots: dict[int, np.ndarray]) -> DecodeInputs:
        arguments, tables = self._arguments, self.input_batch.block_table
        layers = {id(layer): layer for layer in self._context.attn_metadata.values()}.values()
        attention = [getattr(layer, "decode", layer) for layer in layers if _state_blocks(layer) is None]
        for layer in attention:
            layer.max_seq_len = min(layer.max_seq_len + steps, self.max_model_len)

        def feed(tokens: Tensor) -> None:
            if arguments["input_ids"] is not None:
                arguments["input_ids"][:count] = tokens
            if arguments["inputs_embeds"] is not None:  # a model that takes images is given embeddings
                arguments["inputs_embeds"][:count] = self.model.embed_input_ids(tokens)

        return DecodeInputs(
            feed,
            [arguments["positions"][..., :count], *distinct(layer.seq_lens[:count] for layer in attention)],
            [(tables[index].slot_mapping.gpu[:count], self._to_device(own)) for index, own in slots.items()],
            distinct(blocks[:count] for blocks in map(_state_blocks, layers) if blocks is not None),
        )

    def _to_device(self, values: np.ndarray) -> Tensor:
        return async_tensor_h2d(values, device=self.device)


def _state_blocks(metadata: Any) -> Tensor | None:
    """Returns the block [N] of each decoding request's state, if the layer is a recurrent one."""
    if hasattr(metadata, "state_indices_tensor_d"):
        return metadata.state_indices_tensor_d[:, 0]
    return getattr(metadata, "non_spec_state_indices_tensor", None)
