//! What one step leaves for the next: keys and values, and the rows that convolutions look back on.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytemuck::{cast_slice, pod_collect_to_vec};

use super::Program;
use super::operators::Execution;
use crate::Result;
use crate::backend::{KvCache, Matrix};
use crate::graph::{EdgeId, Mask, Op, Padding, Phase, RopeId};
use crate::quant::{KvFormat, Precision};

/// The start of a KV cache, as bytes under names that only the device that saved them knows.
pub type CacheParts = BTreeMap<String, Vec<u8>>;

/// The state of one text or one recording. A step at position zero starts afresh, so a stream can be used again.
///
/// The default stream keeps no keys or values. It is for windows that attention sees whole, from position zero.
#[derive(Default)]
pub struct Stream {
    memory: Memory,
    caches: HashMap<EdgeId, KvCache>,
    /// The latest rows of each node that looks back. With a context, a convolution keeps its padding and every row, so
    /// that a step may go back to any.
    histories: HashMap<EdgeId, Matrix>,
    /// How many rows of the graph's input are real, once the stream is known to end inside a position.
    real_rows: Option<u64>,
    rotary: RotaryTables,
}

/// Which keys and values a stream keeps.
#[derive(Clone, Copy, Default, PartialEq)]
enum Memory {
    #[default]
    Nothing,
    /// It keeps those that a mask can still see, as floats.
    Recent,
    /// It keeps those of this many positions, as the codes of their cache.
    Context(usize),
}

/// All layers need the same tables for one step, and they are slow to make.
#[derive(Default)]
struct RotaryTables {
    rows: Range<usize>,
    tables: HashMap<(RopeId, Phase, Option<Precision>), Matrix>,
}

impl Stream {
    /// A stream in which each step starts where the last one ended.
    pub fn endless() -> Self {
        Self {
            memory: Memory::Recent,
            ..Self::default()
        }
    }

    /// A stream of at most `context` positions, in which a step may go back to any of them. Only a program that
    /// simulates the HTP can run it.
    pub fn with_context(context: usize) -> Self {
        Self {
            memory: Memory::Context(context),
            ..Self::default()
        }
    }

    /// Says how many rows of input the whole stream has, or that its end is not in sight. The rest is padding.
    pub fn set_real_rows(&mut self, rows: Option<u64>) {
        self.real_rows = rows;
    }

    fn part_name(&self, program: &Program, edge: EdgeId) -> String {
        let Memory::Context(context) = self.memory else {
            unreachable!("only a stream with a context has caches");
        };
        format!(
            "simulator/{}/{}",
            program.network().rope_kind(context),
            edge.index()
        )
    }

    /// The codes, scales and convolutions' rows of the first `len` positions.
    pub async fn save(&self, program: &Program, len: usize) -> Result<CacheParts> {
        let mut parts = CacheParts::new();
        for (&edge, cache) in &self.caches {
            let matrices = [&cache.codes, &cache.token_scales];
            let both = program.backend().read_each(&matrices).await?;
            let lens = cache.words_for_positions(len);
            let words = [&both[0][..lens[0]], &both[1][..lens[1]]].concat();
            parts.insert(self.part_name(program, edge), cast_slice(&words).into());
        }
        for node in program.network().nodes() {
            if let Op::History { rows, .. } = node.op
                && let Some(history) = self.histories.get(&node.output)
            {
                let backend = program.backend();
                let start = backend.copy(history.view().rows(0..rows + len));
                let values = backend.read(&start).await?;
                parts.insert(
                    self.part_name(program, node.output),
                    cast_slice(&values).into(),
                );
            }
        }
        Ok(parts)
    }

    /// Takes back what [`Stream::save`] gave. If the parts are not such, it changes nothing and returns `None`.
    pub fn restore(&mut self, program: &Program, len: usize, parts: &CacheParts) -> Option<()> {
        let Memory::Context(context) = self.memory else {
            return None;
        };
        let backend = program.backend();
        let saved = |edge, words: usize| -> Option<Vec<f32>> {
            let part = parts.get(&self.part_name(program, edge))?;
            (part.len() == words * size_of::<f32>()).then(|| pod_collect_to_vec(part))
        };
        let padded = |mut words: Vec<f32>, rows: usize, cols: usize| {
            words.resize(rows * cols, 0.0);
            backend.upload(words, cols)
        };
        let mut caches = HashMap::new();
        let mut histories = HashMap::new();
        for node in program.network().nodes() {
            let edge = node.output;
            let width = program.network()[edge].width;
            if let Op::History { rows, .. } = node.op {
                let start = saved(edge, (rows + len) * width)?;
                histories.insert(edge, padded(start, rows + context, width));
            }
            if let Op::Cache { head_size, .. } = node.op {
                let encoding = program.encodings()?.cache(edge);
                let mut cache = backend.new_cache(encoding, context, width, head_size);
                let [codes_len, scales_len] = cache.words_for_positions(len);
                let mut codes = saved(edge, codes_len + scales_len)?;
                let scales = codes.split_off(codes_len);
                for (matrix, words) in
                    [(&mut cache.codes, codes), (&mut cache.token_scales, scales)]
                {
                    *matrix = padded(words, matrix.rows, matrix.cols);
                }
                caches.insert(edge, cache);
            }
        }
        self.caches = caches;
        self.histories = histories;
        Some(())
    }

    pub(super) fn rotary_table(
        &mut self,
        program: &Program,
        rope: RopeId,
        phase: Phase,
        precision: Option<Precision>,
        rows: Range<usize>,
    ) -> &Matrix {
        if self.rotary.rows != rows {
            self.rotary.tables.clear();
            self.rotary.rows = rows.clone();
        }
        let text_len = match self.memory {
            Memory::Context(context) => context,
            Memory::Nothing | Memory::Recent => rows.end,
        };
        self.rotary
            .tables
            .entry((rope, phase, precision))
            .or_insert_with(|| {
                let rope = &program.network()[rope];
                let mut table = rope.table(phase, rows, text_len);
                if let Some(precision) = precision {
                    precision.rotary_encoding().round_all(&mut table);
                }
                program.backend().upload(table, rope.head_size())
            })
    }
}

impl Execution<'_> {
    /// Adds new keys or values to the stream, and returns them after the earlier ones.
    ///
    /// Every position reads its own keys and values back from the cache too, so that it changes nothing how a text is
    /// split into steps.
    pub fn cache(&mut self, edge: EdgeId, head_size: usize, mask: Mask, mut new: Matrix) -> Matrix {
        let backend = self.backend();
        if let Some(encodings) = self.program.encodings() {
            let encoding = encodings.cache(edge);
            if encoding.format() == KvFormat::Int8PerToken {
                self.program.round(edge, &mut new);
            }
            let empty = |rows| backend.new_cache(encoding, rows, new.cols, head_size);
            if let Memory::Context(context) = self.stream.memory {
                let position = self.activations.positions().start;
                let cache = self
                    .stream
                    .caches
                    .entry(edge)
                    .or_insert_with(|| empty(context));
                backend.cache_store(cache, position, &new);
                return backend.cache_load(cache, position + new.rows);
            }
            // No cache is kept, so the rows only pass through one to be rounded.
            let mut cache = empty(new.rows);
            backend.cache_store(&mut cache, 0, &new);
            new = backend.cache_load(&cache, new.rows);
        }
        if self.stream.memory == Memory::Nothing {
            return new;
        }
        let mut all = new;
        if let Some(past) = self.take_history(edge) {
            let first_seen = mask
                .window()
                .map_or(0, |window| past.rows.saturating_sub(window - 1));
            all = backend.stack(&[past.view().rows(first_seen..past.rows), all.view()]);
        }
        self.stream.histories.insert(edge, backend.copy(all.view()));
        all
    }

    /// Puts the stream's last `rows` rows before the new ones.
    pub fn with_history(
        &mut self,
        edge: EdgeId,
        rows: usize,
        padding: Padding,
        mut new: Matrix,
    ) -> Matrix {
        let backend = self.backend();
        if let Memory::Context(context) = self.stream.memory {
            let empty = || backend.zeros(rows + context, new.cols);
            let history = self.stream.histories.entry(edge).or_insert_with(empty);
            let position = self.activations.positions().start;
            let end = rows + position + new.rows;
            backend.copy_into(
                history.part_mut(rows + position..end, 0..new.cols),
                new.view(),
            );
            return backend.copy(history.view().rows(position..end));
        }
        let pad = |new: &Matrix, nearest: usize, count| match padding {
            Padding::NearestRow => backend.gather_rows(new.view(), &vec![nearest as u32; count]),
            Padding::Zeros => backend.zeros(count, new.cols),
        };
        // The original pads a short last frame at every layer, which is not the same as silence.
        if let Some(real) = self.real_rows_in_step(edge)
            && real < new.rows as u64
        {
            let real = real as usize;
            let tail = pad(&new, real - 1, new.rows - real);
            new = backend.stack(&[new.view().rows(0..real), tail.view()]);
        }
        let past = self
            .take_history(edge)
            .unwrap_or_else(|| pad(&new, 0, rows));
        let all = backend.stack(&[past.view(), new.view()]);
        let latest = backend.copy(all.view().rows(new.rows..all.rows));
        self.stream.histories.insert(edge, latest);
        all
    }

    /// What the last step left for an edge, unless this step starts a stream.
    fn take_history(&mut self, edge: EdgeId) -> Option<Matrix> {
        let past = self.stream.histories.remove(&edge);
        if self.activations.positions().start == 0 {
            None
        } else {
            past
        }
    }

    /// How many rows an edge has from the start of this step to the stream's real end, if that is known.
    fn real_rows_in_step(&self, edge: EdgeId) -> Option<u64> {
        let real_inputs = self.stream.real_rows?;
        let network = self.program.network();
        let input_rate = network.rate_of(network.graph_of(self.activations.next_node())) as u64;
        let rate = network[edge].rate as u64;
        let earlier = self.activations.positions().start as u64 * rate;
        Some((real_inputs * rate).div_ceil(input_rate) - earlier)
    }
}
