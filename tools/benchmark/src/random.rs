//! A checkpoint of Llama 3.2's exact shape with random weights, for measuring memory, size and time.

use std::path::Path;

use base64::Engine;
use clap::ValueEnum;
use hexquant_core::Result;
use hexquant_core::io::Sink;
use hexquant_core::safetensors::Header;
use hexquant_qnn::files::{self, DiskFile};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

const VOCABULARY: usize = 128_256;
const SPECIAL_TOKENS: usize = 256;
const WIDE: usize = 8192;
const KEY_HEADS: usize = 8;

#[derive(Clone, Copy, ValueEnum)]
pub enum Size {
    #[value(name = "1B")]
    One,
    #[value(name = "3B")]
    Three,
}

pub async fn write(size: Size, blocks: Option<usize>, folder: &Path) -> Result<()> {
    let (hidden, heads, all_blocks) = match size {
        Size::One => (2048, 32, 16),
        Size::Three => (3072, 24, 28),
    };
    let (blocks, keys) = (blocks.unwrap_or(all_blocks), KEY_HEADS * hidden / heads);
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": WIDE,
        "num_hidden_layers": blocks, "num_attention_heads": heads, "num_key_value_heads": KEY_HEADS,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 500_000, "tie_word_embeddings": true,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 8192,
        },
    });
    files::write(&folder.join("config.json"), config.to_string())?;
    files::write(&folder.join("tokenizer.model"), tokenizer())?;

    let block: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[hidden]),
        ("post_attention_layernorm", &[hidden]),
        ("self_attn.q_proj", &[hidden, hidden]),
        ("self_attn.k_proj", &[keys, hidden]),
        ("self_attn.v_proj", &[keys, hidden]),
        ("self_attn.o_proj", &[hidden, hidden]),
        ("mlp.gate_proj", &[WIDE, hidden]),
        ("mlp.up_proj", &[WIDE, hidden]),
        ("mlp.down_proj", &[hidden, WIDE]),
    ];
    let mut tensors = vec![
        ("embed_tokens".into(), vec![VOCABULARY, hidden]),
        ("norm".into(), vec![hidden]),
    ];
    tensors.extend(
        (0..blocks).flat_map(|at| {
            block.map(|(name, shape)| (format!("layers.{at}.{name}"), shape.into()))
        }),
    );
    let (mut header, sink) = (
        Header::default(),
        DiskFile::open_or_create(&folder.join("model.safetensors"))?,
    );
    tensors
        .iter()
        .for_each(|(name, shape)| header.push(format!("model.{name}.weight"), "BF16", shape));
    sink.append(&header.to_bytes()).await?;

    // Rows are cut from one pool of roughly normal values, at seeded places.
    let (mut random, bf16) = (ChaCha8Rng::seed_from_u64(0), |value: f32| {
        (value.to_bits() >> 16) as u16
    });
    let mut normal = || 0.04 * (random.random::<[f32; 3]>().iter().sum::<f32>() - 1.5);
    let pool: Vec<u16> = (0..1 << 24).map(|_| bf16(normal())).collect();
    for (_, shape) in tensors {
        let values: Vec<u16> = match shape[..] {
            [rows, cols] => (0..rows)
                .flat_map(|_| &pool[random.random_range(0..pool.len() - cols)..][..cols])
                .copied()
                .collect(),
            _ => vec![bf16(1.0); hidden],
        };
        sink.append(bytemuck::cast_slice(&values)).await?;
    }
    Ok(())
}

/// A tiktoken file: every byte, and then ever longer runs of letters.
fn tokenizer() -> String {
    let mut tokens: Vec<Vec<u8>> = (0..=u8::MAX).map(|byte| vec![byte]).collect();
    let mut stems: std::collections::VecDeque<_> =
        (b'a'..=b'z').chain([b' ']).map(|byte| vec![byte]).collect();
    while tokens.len() < VOCABULARY {
        let stem = stems.pop_front().expect("each stem adds more");
        let longer = (b'a'..=b'z').map(|letter| [&stem[..], &[letter]].concat());
        tokens.extend(longer.clone());
        stems.extend(longer);
    }
    let line = |(rank, token)| {
        format!(
            "{} {rank}\n",
            base64::prelude::BASE64_STANDARD.encode(token)
        )
    };
    tokens
        .iter()
        .take(VOCABULARY - SPECIAL_TOKENS)
        .enumerate()
        .map(line)
        .collect()
}
