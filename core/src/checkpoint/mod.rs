//! A model's files, in Hugging Face's layout, Meta's or Kyutai's. Opening reads headers; tensors are read when asked for.
//!
//! Whatever the layout, tensors have Hugging Face's names and come out as the floats that the model computes with.

mod fp8;
pub mod hub;
mod hugging_face;
mod kyutai;
mod lora;
mod meta;
mod mistakes;
mod names;
mod pages;
mod pickle;
mod rotations;
mod tensor;
mod torch;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use xxhash_rust::xxh3::Xxh3;

pub use lora::base_named_by;
pub use mistakes::refuse_lookalike;
pub use rotations::LearnedRotations;

use self::tensor::Tensor;
use crate::io::{Folder, Source};
use crate::models::{ModelConfig, TiedTensors};
use crate::parallel::*;
use crate::simd::vectorized;
use crate::{Result, ensure, error};

type Tensors = BTreeMap<String, Tensor>;

/// The rows of a tied table and its stored head that opening compares.
const GLANCED_ROWS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    HuggingFace,
    Meta,
    /// Meta's, already in 4 bits, with a Hadamard before each last projection.
    SpinQuant,
    /// Meta's, already in 4 bits, with adapters.
    QLora,
}

impl Layout {
    /// For a checkpoint that was quantized before it reached us, how.
    pub fn prior_quantization(self) -> Option<&'static str> {
        match self {
            Self::SpinQuant => Some("SpinQuant"),
            Self::QLora => Some("QLoRA"),
            Self::HuggingFace | Self::Meta => None,
        }
    }
}

#[derive(Clone)]
pub struct Checkpoint {
    pub folder: Rc<dyn Folder>,
    pub config: ModelConfig,
    pub layout: Layout,
    /// The user's own rotations, in place of ours.
    pub rotations: Option<LearnedRotations>,
    tensors: Tensors,
    checksum: OnceCell<String>,
}

impl Checkpoint {
    pub async fn open(folder: Rc<dyn Folder>) -> Result<Self> {
        Self::with_adapter(folder, None).await
    }

    /// Opens a model as it is with a LoRA adapter merged in, if one is given.
    pub async fn with_adapter(
        mut folder: Rc<dyn Folder>,
        adapter: Option<Rc<dyn Folder>>,
    ) -> Result<Self> {
        let files = hugging_face::weight_files(&*folder).await?;
        // Some repositories hold both layouts, and some of Meta's have a token config.json.
        let is_metas = files.is_none() && meta::is_in(&*folder).await?;
        mistakes::refuse_adapter(&*folder, files.is_some() || is_metas).await?;
        let (config, layout, tensors) = if is_metas {
            ensure!(
                adapter.is_none(),
                Unsupported,
                "{}: an adapter needs its base model in Hugging Face's layout, not in Meta's",
                folder.name()
            );
            meta::read(&*folder).await?
        } else {
            hugging_face::read(&*folder, files, adapter.as_deref()).await?
        };
        if let Some(adapter) = adapter {
            folder = Rc::new(lora::Overlay::new(folder, adapter));
        }
        let checkpoint = Self {
            folder,
            config,
            layout,
            rotations: None,
            tensors,
            checksum: OnceCell::new(),
        };
        checkpoint.check_tensors()?;
        // A head that was trained apart nearly always shows it at once, so a plan need not read two whole tables.
        checkpoint.untied_unless_equal(Some(GLANCED_ROWS)).await
    }

    /// The same model, once a head that is stored beside its tied table has been compared with it in full.
    /// Whatever computes with the weights must use this.
    pub async fn confirmed(&self) -> Result<Self> {
        self.clone().untied_unless_equal(None).await
    }

    /// A fine-tune may keep `tie_word_embeddings` and save a head of its own. `transformers` then uses that head.
    /// With a `limit`, only that many rows are compared.
    async fn untied_unless_equal(mut self, limit: Option<usize>) -> Result<Self> {
        if let Some(tied) = self.config.tied_tensors()
            && self.tensors.contains_key(&tied.head)
            && !self.are_equal(&tied, limit).await?
        {
            self.config.untie();
            self.checksum.take();
            self.check_tensors()?;
        }
        Ok(self)
    }

    async fn are_equal(
        &self,
        TiedTensors { table, head }: &TiedTensors,
        limit: Option<usize>,
    ) -> Result<bool> {
        let shape = &self.tensors[table].stored.shape;
        if self.tensors[head].stored.shape != *shape || self.tensors[head].check().is_err() {
            return Ok(false);
        }
        let all_rows = shape[0] as usize;
        for rows in self.pieces(table, limit.unwrap_or(all_rows).min(all_rows)) {
            if self.read_rows(table, rows.clone()).await? != self.read_rows(head, rows).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A tensor's first rows, in runs that are worth a read and small enough to hold.
    fn pieces(&self, name: &str, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        const LEAST_ELEMENTS: usize = 1 << 20;
        let stored = &self.tensors[name].stored;
        let step = stored
            .file
            .worthwhile_bytes()
            .max(LEAST_ELEMENTS)
            .div_ceil(stored.width());
        (0..rows)
            .step_by(step)
            .map(move |start| start..rows.min(start + step))
    }

    /// Finds a missing, misshapen or unexpected tensor now, rather than minutes into a run.
    fn check_tensors(&self) -> Result<()> {
        let expected = self.config.float_network().checkpoint_tensors();
        let config = if self.layout == Layout::HuggingFace {
            "config.json"
        } else {
            "params.json"
        };
        for (name, shape) in &expected {
            let tensor = self.tensors.get(name).ok_or_else(|| {
                let tie = if name == names::HEAD {
                    ", and tie_word_embeddings is not true"
                } else {
                    ""
                };
                error!(
                    Input,
                    "{}: the weights lack {name}{tie}. Is {config} this model's own?",
                    self.folder.name()
                )
            })?;
            let (file, found) = (tensor.stored.file.name(), &tensor.shape());
            ensure!(
                found == shape,
                Input,
                "{file}: {name} has shape {found:?}, but {config} implies {shape:?}. Bring the matching files."
            );
            tensor
                .check()
                .map_err(|error| error.at(format!("{file}: {name}")))?;
        }
        for (name, tensor) in &self.tensors {
            ensure!(
                expected.contains_key(name) || self.config.is_redundant_tensor(name),
                Unsupported,
                "{}: the tensor {name:?} is no part of the model that {config} describes, and ignoring it would \
                 change the model. Bring a plain checkpoint with its own {config}.",
                tensor.stored.file.name()
            );
        }
        Ok(())
    }

    /// Reads rows of a matrix, or the elements of a vector, as finite `f32`.
    pub async fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let tensor = &self.tensors[name];
        let values = tensor.read_rows(rows).await?;
        ensure!(
            are_finite(&values),
            Input,
            "{}: {name} holds NaN or infinite values. The checkpoint is damaged; download or save it again.",
            tensor.stored.file.name()
        );
        Ok(values)
    }

    /// Reads scattered rows of a matrix. Neighbours are read together, since each read has a fixed cost.
    pub async fn gather_rows(&self, name: &str, rows: &[u32]) -> Result<Vec<f32>> {
        const LEAST_NEIGHBOURHOOD: usize = 64;
        let stored = &self.tensors[name].stored;
        let width = stored.width();
        let neighbourhood = (stored.file.worthwhile_bytes() / width).max(LEAST_NEIGHBOURHOOD);
        let mut wanted: Vec<(usize, usize)> =
            rows.iter().map(|&row| row as usize).zip(0..).collect();
        wanted.sort_unstable();
        let mut values = vec![0.0; rows.len() * width];
        for near in wanted.chunk_by(|a, b| a.0 / neighbourhood == b.0 / neighbourhood) {
            let first = near[0].0;
            let span = self
                .read_rows(name, first..near[near.len() - 1].0 + 1)
                .await?;
            for &(row, place) in near {
                values[place * width..][..width]
                    .copy_from_slice(&span[(row - first) * width..][..width]);
            }
        }
        Ok(values)
    }

    /// The text of the model's licence or, if only its card names one, that line.
    pub async fn licence(&self) -> Result<Option<String>> {
        /// A card's settings come first, within this many lines.
        const CARD_SETTINGS_LINES: usize = 64;
        for name in ["LICENSE", "LICENSE.txt", "LICENSE.md"] {
            if let Some(text) = self.short_text(name).await? {
                return Ok(Some(text));
            }
        }
        let card = self.short_text("README.md").await?.unwrap_or_default();
        let mut settings = card.lines().take(CARD_SETTINGS_LINES);
        let line = settings.find(|line| line.starts_with("license:"));
        Ok(line.map(|line| format!("{line}\n")))
    }

    /// A file's text, unless the file is missing or too long to be a licence.
    async fn short_text(&self, name: &str) -> Result<Option<String>> {
        const MAX_BYTES: u64 = 200_000;
        let file = match self.folder.open(name).await? {
            Some(file) if file.size() <= MAX_BYTES => file,
            _ => return Ok(None),
        };
        let bytes = file.read(0, file.size() as usize).await?;
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
        Ok(Some(text.trim_start_matches('\u{feff}').into()))
    }

    /// A hash of every weight's values, whatever their layout and type in the files. Reading them all also finds a
    /// damaged one before any work is spent.
    pub async fn checksum(&self) -> Result<String> {
        if let Some(known) = self.checksum.get() {
            return Ok(known.clone());
        }
        let mut hasher = Xxh3::new();
        for (name, shape) in self.config.float_network().checkpoint_tensors() {
            for rows in self.pieces(&name, shape[0] as usize) {
                hasher.update(bytemuck::cast_slice(&self.read_rows(&name, rows).await?));
            }
        }
        Ok(self
            .checksum
            .get_or_init(|| format!("{:016x}", hasher.digest()))
            .clone())
    }
}

fn are_finite(values: &[f32]) -> bool {
    /// A thread checks this many values at a time.
    const TASK_LEN: usize = 1 << 16;
    values.par_chunks(TASK_LEN).all(|values| {
        // Unlike `all`, a fold never stops early, and so can use vectors.
        vectorized!(
            values
                .iter()
                .fold(true, |finite, value| finite & value.is_finite())
        )
    })
}

/// One of a model's files, if it is there and is not something else under that name.
pub(crate) async fn optional(folder: &dyn Folder, file: &str) -> Result<Option<Rc<dyn Source>>> {
    let source = folder.open(file).await?;
    if let Some(source) = &source {
        refuse_lookalike(&**source).await?;
    }
    Ok(source)
}

pub(crate) async fn require(folder: &dyn Folder, file: &str) -> Result<Rc<dyn Source>> {
    optional(folder, file)
        .await?
        .ok_or_else(|| mistakes::missing(folder, file))
}
