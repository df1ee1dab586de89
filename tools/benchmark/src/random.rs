//! A checkpoint of Llama 3.2's exact shape with random weights, for measuring memory, size and time.

use std::collections::VecDeque;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::ValueEnum;
use hexquant_core::Result;
use hexquant_core::io::Sink;
use hexquant_core::safetensors::Header;
use hexquant_qnn::files::{self, DiskFile};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

const VOCABULARY: usize = 128_256;
const SPECIAL_TOKENS: usize = 256;
const FEED_FORWARD_WIDTH: usize = 8192;
const KEY_HEADS: usize = 8;
/// Rows are cut at seeded places from one pool of this many values, which is much quicker than drawing every weight.
const POOL_LEN: usize = 1 << 24;
/// A sum of three uniform draws has a deviation of a half, so the weights get one of 0.02.
const WEIGHT_SCALE: f32 = 0.04;

#[derive(Clone, Copy, ValueEnum)]
pub enum Size {
    #[value(name = "1B")]
    One,
    #[value(name = "3B")]
    Three,
}

/// What differs between the two sizes.
struct Dimensions {
    hidden: usize,
    heads: usize,
    blocks: usize,
}

impl Dimensions {
    fn of(size: Size) -> Self {
        match size {
            Size::One => Self {
                hidden: 2048,
                heads: 32,
                blocks: 16,
            },
            Size::Three => Self {
                hidden: 3072,
                heads: 24,
                blocks: 28,
            },
        }
    }

    fn config(&self) -> Value {
        json!({
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": self.hidden,
            "intermediate_size": FEED_FORWARD_WIDTH,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": self.heads,
            "num_key_value_heads": KEY_HEADS,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000,
            "tie_word_embeddings": true,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32,
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                "original_max_position_embeddings": 8192,
            },
        })
    }

    /// Lists each module that has a weight, with the weight's shape.
    fn modules(&self) -> Vec<(String, Vec<usize>)> {
        let hidden = self.hidden;
        let keys = KEY_HEADS * hidden / self.heads;
        let in_each_block: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[hidden]),
            ("post_attention_layernorm", &[hidden]),
            ("self_attn.q_proj", &[hidden, hidden]),
            ("self_attn.k_proj", &[keys, hidden]),
            ("self_attn.v_proj", &[keys, hidden]),
            ("self_attn.o_proj", &[hidden, hidden]),
            ("mlp.gate_proj", &[FEED_FORWARD_WIDTH, hidden]),
            ("mlp.up_proj", &[FEED_FORWARD_WIDTH, hidden]),
            ("mlp.down_proj", &[hidden, FEED_FORWARD_WIDTH]),
        ];
        let mut modules = vec![
            ("embed_tokens".into(), vec![VOCABULARY, hidden]),
            ("norm".into(), vec![hidden]),
        ];
        for block in 0..self.blocks {
            for (name, shape) in in_each_block {
                modules.push((format!("layers.{block}.{name}"), shape.into()));
            }
        }
        modules
    }
}

pub async fn write(size: Size, blocks: Option<usize>, folder: &Path) -> Result<()> {
    let mut dimensions = Dimensions::of(size);
    if let Some(blocks) = blocks {
        dimensions.blocks = blocks;
    }
    files::write(&folder.join("config.json"), dimensions.config().to_string())?;
    files::write(&folder.join("tokenizer.model"), tokenizer())?;
    write_weights(&dimensions, &folder.join("model.safetensors")).await
}

async fn write_weights(dimensions: &Dimensions, path: &Path) -> Result<()> {
    let modules = dimensions.modules();
    let mut header = Header::default();
    for (name, shape) in &modules {
        header.push(format!("model.{name}.weight"), "BF16", shape);
    }
    let sink = DiskFile::open_or_create(path)?;
    sink.append(&header.to_bytes()).await?;

    let mut random = ChaCha8Rng::seed_from_u64(0);
    let pool: Vec<u16> = (0..POOL_LEN)
        .map(|_| bf16(random_weight(&mut random)))
        .collect();
    for (_, shape) in modules {
        let values = match shape[..] {
            [rows, cols] => matrix(rows, cols, &pool, &mut random),
            // Every other weight is a norm's gain.
            _ => vec![bf16(1.0); dimensions.hidden],
        };
        sink.append(bytemuck::cast_slice(&values)).await?;
    }
    Ok(())
}

/// Draws a roughly normal weight, as a sum of three uniform draws less their mean.
fn random_weight(random: &mut ChaCha8Rng) -> f32 {
    let draws: [f32; 3] = random.random();
    let sum: f32 = draws.iter().sum();
    WEIGHT_SCALE * (sum - 1.5)
}

/// A bf16 is the high half of an f32.
fn bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

fn matrix(rows: usize, cols: usize, pool: &[u16], random: &mut ChaCha8Rng) -> Vec<u16> {
    let mut values = Vec::with_capacity(rows * cols);
    for _ in 0..rows {
        let start = random.random_range(0..pool.len() - cols);
        values.extend_from_slice(&pool[start..start + cols]);
    }
    values
}

/// Makes a tiktoken file: every byte, and then ever longer runs of letters.
fn tokenizer() -> String {
    let mut tokens: Vec<Vec<u8>> = (0..=u8::MAX).map(|byte| vec![byte]).collect();
    let first_bytes = (b'a'..=b'z').chain(*b" ");
    let mut stems: VecDeque<_> = first_bytes.map(|byte| vec![byte]).collect();
    while tokens.len() < VOCABULARY {
        let stem = stems.pop_front().expect("each stem adds more");
        for letter in b'a'..=b'z' {
            let longer = [&stem[..], &[letter]].concat();
            tokens.push(longer.clone());
            stems.push_back(longer);
        }
    }
    tokens.truncate(VOCABULARY - SPECIAL_TOKENS);

    let mut text = String::new();
    for (rank, token) in tokens.iter().enumerate() {
        text += &format!("{} {rank}\n", BASE64_STANDARD.encode(token));
    }
    text
}

/// The `config.json` of a size.
pub fn config(size: Size) -> Value {
    Dimensions::of(size).config()
}
