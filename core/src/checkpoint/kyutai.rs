//! Mimi as Kyutai's own code saves it: one safetensors file, under other names, and usually with no configuration.

use super::hugging_face::read_safetensors;
use super::tensor::{Stored, Tensor};
use super::{Layout, Tensors};
use crate::Result;
use crate::io::Folder;
use crate::models::{Mimi, ModelConfig};
use crate::safetensors::element_bytes;

const FIRST_TENSOR: &str = "encoder.model.0.conv.conv.weight";

/// Kyutai's words for Hugging Face's, in the order that they are replaced.
const RENAMES: [(&str, &str); 21] = [
    ("convtr", "conv"),
    (".conv.conv.", ".conv."),
    (".conv.conv.", ".conv."),
    ("coder.model.", "coder.layers."),
    ("_transformer.transformer.", "_transformer."),
    ("in_projs.0.weight", "in_proj_weight"),
    ("out_projs.0", "out_proj"),
    ("out_proj", "o_proj"),
    (".linear1.", ".mlp.fc1."),
    (".linear2.", ".mlp.fc2."),
    (".norm1.", ".input_layernorm."),
    (".norm2.", ".post_attention_layernorm."),
    ("layer_scale_1", "self_attn_layer_scale"),
    ("layer_scale_2", "mlp_layer_scale"),
    ("rvq_first", "semantic_residual_vector_quantizer"),
    ("rvq_rest", "acoustic_residual_vector_quantizer"),
    (".vq.", "."),
    ("._codebook", ".codebook"),
    ("._initialized", ".initialized"),
    ("embedding_sum", "embed_sum"),
    (".in_proj.weight", ".in_proj_weight"),
];

/// The model in a folder that has no configuration, if one of its files is Kyutai's.
pub async fn find(folder: &dyn Folder) -> Result<Option<(ModelConfig, Layout, Tensors)>> {
    let mut names = folder.list();
    names.sort();
    for name in names
        .iter()
        .filter(|name| name.to_ascii_lowercase().ends_with(".safetensors"))
    {
        let Some(file) = folder.open(name).await? else {
            continue;
        };
        let Some(stored) = read_safetensors(file)
            .await
            .ok()
            .filter(|stored| stored.contains_key(FIRST_TENSOR))
        else {
            continue;
        };
        let tensors: Tensors = stored
            .into_iter()
            .map(|(name, stored)| (name, Tensor::plain(stored)))
            .collect();
        let num_quantizers = tensors
            .keys()
            .filter(|name| name.ends_with(".cluster_usage"))
            .count();
        let config = Mimi {
            num_quantizers,
            ..Mimi::default()
        };
        let (tensors, config) = (renamed(tensors, &config), ModelConfig::Mimi(config));
        config.validate().map_err(|error| error.at(name))?;
        return Ok(Some((config, Layout::HuggingFace, tensors)));
    }
    Ok(None)
}

/// The tensors under Hugging Face's names, if they have Kyutai's.
pub fn renamed(tensors: Tensors, config: &Mimi) -> Tensors {
    if !tensors.contains_key(FIRST_TENSOR) {
        return tensors;
    }
    let mut renamed = Tensors::new();
    for (name, tensor) in tensors {
        let name = RENAMES
            .iter()
            .fold(name, |name, (own, ours)| name.replace(own, ours));
        let (Some(prefix), &[rows, cols], Some(bytes), false) = (
            name.strip_suffix("in_proj_weight"),
            &tensor.stored.shape[..],
            element_bytes(&tensor.stored.dtype),
            tensor.stored.column_major,
        ) else {
            renamed.insert(name, tensor);
            continue;
        };
        // Queries, keys and values lie one under another, the first two in interleaved RoPE order.
        for (index, part) in (0..).zip(["q", "k", "v"]) {
            let start = tensor.stored.start + index * (rows / 3) * cols * bytes;
            let stored = Stored {
                start,
                shape: vec![rows / 3, cols],
                crc: None,
                ..tensor.stored.clone()
            };
            let interleaved = (part != "v").then_some(config.head_dim);
            renamed.insert(
                format!("{prefix}{part}_proj.weight"),
                Tensor {
                    interleaved,
                    ..Tensor::plain(stored)
                },
            );
        }
    }
    renamed
}
