"""Tells vLLM's CPU attention where images lie, as Gemma 4's windowed layers let an image's tokens see each other.

Their places travel in a field that is passed on to the operator, and for which ours has no other use.
"""

from typing import Any

from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder


def install(model_type: str) -> None:
    build = CPUAttentionMetadataBuilder.build

    def with_images(builder: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        metadata = build(builder, common_prefix_len, common_attn_metadata, **options)
        metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges
        return metadata

    if model_type == "gemma4":
        CPUAttentionMetadataBuilder.build = with_images
