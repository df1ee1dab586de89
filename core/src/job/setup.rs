//! All that a run settles before it reads a weight: the plan, the calibration data and what goes into the header.

use serde_json::json;

use super::options::Method;
use super::{Options, speech};
use crate::artifact::{Extras, Provenance, checksum, compress_tokenizer};
use crate::backend::{Backend, DeviceInfo, Matrix};
use crate::checkpoint::Checkpoint;
use crate::graph::Graph;
use crate::interpreter::Loader;
use crate::models::Mimi;
use crate::recipe::Plan;
use crate::text::{Corpus, Passage, Tokenizer, Windows};
use crate::{Result, ensure};

/// The longest window taken from the built-in texts beside the user's. The held-out one has about 5,000 tokens.
const MAX_BUILT_IN_LEN: usize = 4096;

/// One window of what the model reads.
pub enum Input {
    Tokens(Vec<u32>),
    Audio(Vec<f32>),
}

pub struct Job {
    /// Before any budget is spent.
    pub plan: Plan,
    pub method: Method,
    /// A codec has none.
    pub tokenizer: Option<Tokenizer>,
    pub data: Data,
    pub extras: Extras,
}

#[derive(Default)]
pub struct Data {
    pub windows: Vec<Input>,
    /// How many of those are the user's. They come first.
    pub own_windows: usize,
    /// These widen activation ranges, but no weight is fitted to them.
    pub range_only: Vec<Input>,
    /// What the report scores of the user's text or audio. Calibration never sees it.
    pub held_out_text: Vec<Passage>,
    pub held_out_audio: Vec<f32>,
}

impl Input {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Tokens(tokens) => bytemuck::cast_slice(tokens),
            Self::Audio(samples) => bytemuck::cast_slice(samples),
        }
    }

    pub fn positions(&self, graph: &Graph) -> usize {
        self.bytes().len() / 4 / graph.input_rate()
    }

    pub fn tokens(&self) -> &[u32] {
        if let Self::Tokens(tokens) = self {
            tokens
        } else {
            &[]
        }
    }

    /// The graph's first edge, for at most `limit` positions.
    pub async fn load(
        &self,
        backend: &dyn Backend,
        graph: &Graph,
        loader: &Loader<'_>,
        limit: usize,
    ) -> Result<Matrix> {
        let rows = self.positions(graph).min(limit) * graph.input_rate();
        match self {
            Self::Tokens(tokens) => {
                loader
                    .embed(&graph.weights[graph.embedding_weight()], &tokens[..rows])
                    .await
            }
            Self::Audio(samples) => Ok(backend.upload(samples[..rows].to_vec(), 1)),
        }
    }
}

impl Job {
    pub async fn new(
        checkpoint: &Checkpoint,
        options: &Options,
        device: DeviceInfo,
    ) -> Result<Self> {
        let has_data = !options.calibration.is_empty();
        ensure!(
            has_data || !options.calibration_only,
            Input,
            "calibration is to use only your data, but none was given"
        );
        let plan = options.plan(checkpoint)?;
        let mut extras = Extras {
            licence: checkpoint.licence().await?,
            ..Extras::default()
        };
        let (tokenizer, data) = match plan.config.codec() {
            Ok(config) => (None, Data::of_audio(&plan, config, options).await?),
            Err(_) => {
                let tokenizer = Tokenizer::read(checkpoint).await?;
                extras.compressed_tokenizer = compress_tokenizer(&tokenizer.definition);
                extras.chat = tokenizer.chat.clone();
                let data = Data::of_text(&plan, &tokenizer, options).await?;
                (Some(tokenizer), data)
            }
        };
        extras.provenance = Provenance {
            hexquant_version: env!("CARGO_PKG_VERSION").into(),
            device,
            seed: options.seed,
            effort: format!("{:?}", options.effort).to_lowercase(),
            calibration_windows: data.windows.len(),
            own_windows: Some(data.own_windows),
            calibration_window_len: data.windows[0].positions(&plan.graph),
            calibration_checksum: checksum_of(&data.windows),
            weights_checksum: None,
            rotation_checksum: checkpoint
                .rotations
                .as_ref()
                .map(|rotations| rotations.checksum.clone()),
            imported_from: checkpoint.layout.prior_quantization().map(Into::into),
        };
        Ok(Self {
            plan,
            method: options.effort.method(),
            tokenizer,
            data,
            extras,
        })
    }

    /// Takes in what only the weights can tell, once they are at hand. `checkpoint` must be a confirmed one.
    pub async fn complete(&mut self, checkpoint: &Checkpoint, options: &Options) -> Result<()> {
        self.plan = options.plan(checkpoint)?;
        self.extras.provenance.weights_checksum = Some(checkpoint.checksum().await?);
        Ok(())
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.data.windows.iter().chain(&self.data.range_only)
    }

    pub fn positions(&self) -> u64 {
        self.inputs()
            .map(|window| window.positions(&self.plan.graph) as u64)
            .sum()
    }

    /// A hash of everything that decides the artifact's weights.
    pub fn fingerprint(&self) -> String {
        let Extras {
            compressed_tokenizer,
            chat,
            provenance,
            licence,
        } = &self.extras;
        let inputs = json!([
            self.plan.config,
            checksum(compressed_tokenizer),
            chat,
            licence
        ]);
        let settings = json!([
            crate::BUILD,
            self.plan.recipe,
            provenance,
            checksum_of(&self.data.range_only)
        ]);
        checksum(format!("{inputs}{settings}").as_bytes())
    }
}

impl Data {
    async fn of_text(plan: &Plan, tokenizer: &Tokenizer, options: &Options) -> Result<Self> {
        let built_in = Corpus::new(&[options.built_in.calibration(false).await?]);
        let count = options.default_windows(plan);
        let limit = plan.config.max_positions();
        let inputs =
            |windows: Vec<Vec<u32>>| Vec::from_iter(windows.into_iter().map(Input::Tokens));
        if options.calibration.is_empty() {
            let windows = built_in
                .windows(tokenizer, options.windows, count, limit)
                .await?;
            return Ok(Self {
                windows: inputs(windows),
                ..Self::default()
            });
        }
        let own = Corpus::new(&options.calibration);
        let held_out = options.effort.method().report_windows;
        let (mut windows, held_out_text) = own
            .windows_and_held_out(tokenizer, options.windows, count, held_out, limit)
            .await?;
        let own_windows = windows.len();
        let as_long = built_in_windows(windows[0].len());
        let mut range_only = Vec::new();
        if options.blends(plan) {
            // However little the user brings, chat gets what it needs, unless a number of windows was asked for.
            windows.extend(
                built_in
                    .windows(
                        tokenizer,
                        as_long,
                        options.windows.count.unwrap_or(count),
                        limit,
                    )
                    .await?,
            );
        } else {
            // The user's text may hold no chat, and ranges must hold for chat all the same.
            range_only = built_in.windows(tokenizer, as_long, 1, limit).await?;
        }
        Ok(Self {
            windows: inputs(windows),
            own_windows,
            range_only: inputs(range_only),
            held_out_text,
            ..Self::default()
        })
    }

    async fn of_audio(plan: &Plan, config: &Mimi, options: &Options) -> Result<Self> {
        let is_own = !options.calibration.is_empty();
        let sources = if is_own {
            options.calibration.clone()
        } else {
            vec![options.built_in.calibration(true).await?]
        };
        let shape = speech::Shape::new(config, options.windows, options.default_windows(plan))?;
        let held_out = if is_own {
            options.effort.method().report_windows
        } else {
            0
        };
        let (recorded, held_out_audio) = speech::read(&sources, shape, held_out).await?;
        let windows = speech::windows(&recorded, shape, options.seed)?;
        Ok(Self {
            own_windows: if is_own { windows.len() } else { 0 },
            range_only: [speech::extremes(&windows[0]), speech::faults(&windows[0])]
                .map(Input::Audio)
                .into(),
            windows: windows.into_iter().map(Input::Audio).collect(),
            held_out_audio,
            ..Self::default()
        })
    }
}

fn checksum_of(windows: &[Input]) -> String {
    checksum(
        windows
            .iter()
            .map(|window| checksum(window.bytes()))
            .collect::<String>()
            .as_bytes(),
    )
}

/// Windows of a built-in text that are as long as the user's, as far as the text allows.
pub fn built_in_windows(len: usize) -> Windows {
    Windows {
        count: None,
        len: Some(len.min(MAX_BUILT_IN_LEN)),
    }
}
