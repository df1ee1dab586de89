//! The WebGPU backend. Each method fills in one shader's parameters; the arithmetic is in `shaders/`.

mod adapter;
mod attention;
mod commands;
mod device;
mod gemm;
mod params;
mod pool;
mod shaders;
#[cfg(not(target_arch = "wasm32"))]
mod timer;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;

use self::device::{Device, Prefix};
use self::gemm::Batches;
pub use self::gemm::Tiling;
use self::params::*;
pub use self::pool::DeviceBuffer;
use self::shaders::{Call, GROUP};
#[cfg(not(target_arch = "wasm32"))]
pub use self::timer::{KernelTime, KernelTimes};
use super::{
    Accuracy, Attention, Backend, Buffer, Combine, DeviceInfo, HISTOGRAM_BINS, KvCache, Matrix,
    PackedRows, Sweep, Update, View, ViewMut, scale_search_range,
};
use crate::Result;
use crate::graph::Function;
use crate::quant::{Affine, Encoding, KvFormat, MAX_MULTIPLIER, WeightFormat, words_for};

/// The workgroups that WebGPU allows in one dimension of a dispatch.
const MAX_GROUPS: usize = 65_535;
/// A matrix of this many elements fills a GPU.
const BATCH_ELEMENTS: usize = 1 << 22;
/// The words to read back with one wait, which is far within a buffer's limit.
const WORDS_A_WAIT: usize = 16 << 20;
/// A buffer that grows with each step of a generation has its rows rounded up to a multiple of this, so that the
/// steps reuse a few buffers rather than each making its own.
const ROWS_STEP: usize = 64;

pub struct Gpu {
    device: Device,
    tiling: Tiling,
    product_flops: AtomicU64,
}

impl Gpu {
    /// Opens the best adapter, with the tiling that suits it unless one is given.
    pub async fn open(tiling: Option<Tiling>) -> Result<Self> {
        let device = Device::open().await?;
        let suited = if device.info.software {
            Tiling::Registers
        } else {
            Tiling::Workgroup
        };
        Ok(Self {
            device,
            tiling: tiling.unwrap_or(suited),
            product_flops: AtomicU64::new(0),
        })
    }

    /// How often the host has waited for a result.
    pub fn waits(&self) -> u64 {
        self.device.waits()
    }

    /// The arithmetic that matrix products have done so far.
    pub fn product_flops(&self) -> u64 {
        self.product_flops.load(Ordering::Relaxed)
    }

    /// Times every dispatch from now on, if the GPU has timestamps. That slows the host a little.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn start_timing(&self) {
        self.device.start_timing();
    }

    /// What each shader has cost up to the last read, if dispatches are being timed.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn kernel_times(&self) -> Option<KernelTimes> {
        self.device.kernel_times()
    }

    /// A matrix that may hold anything.
    fn allocate(&self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Device(self.device.allocate(rows * cols)),
            rows,
            cols,
        }
    }

    fn upload_indices(&self, indices: &[u32]) -> Buffer {
        Buffer::Device(self.device.upload(bytemuck::cast_slice(indices)))
    }

    fn dispatch(&self, call: Call, buffers: &[&Buffer], groups: [usize; 3]) {
        let buffers = Vec::from_iter(buffers.iter().map(|buffer| on_device(buffer)));
        self.device.dispatch(call, &buffers, groups);
    }

    /// Runs at least `invocations` invocations of a one-dimensional shader. A dispatch that is too long for one
    /// dimension is folded into two.
    fn run(&self, call: Call, buffers: &[&Buffer], invocations: usize) {
        let groups = invocations.div_ceil(GROUP);
        let folds = groups.div_ceil(MAX_GROUPS).max(1);
        self.dispatch(call, buffers, [groups.div_ceil(folds), folds, 1]);
    }

    /// Copies the rows of `source` that `order` names, or all of them if there is no order.
    fn gather(&self, output: ViewMut, source: View, order: Option<&Buffer>) {
        let params = GatherRowsParams {
            source: ViewParams::new(source.layout),
            output: ViewParams::new(output.layout),
            is_ordered: order.is_some().into(),
        };
        // The order's binding needs some buffer, even when the shader does not read it.
        let buffers = [source.buffer, order.unwrap_or(source.buffer), output.buffer];
        let elements = output.layout.rows * output.layout.cols;
        self.run(shaders::GATHER_ROWS.with(&params), &buffers, elements);
    }
}

fn on_device(buffer: &Buffer) -> &DeviceBuffer {
    match buffer {
        Buffer::Device(buffer) => buffer,
        Buffer::Host(_) => unreachable!("a CPU matrix was given to the GPU backend"),
    }
}

#[async_trait(?Send)]
impl Backend for Gpu {
    fn info(&self) -> DeviceInfo {
        self.device.info.clone()
    }

    fn dispatches(&self) -> u64 {
        self.device.dispatches()
    }

    fn threads(&self) -> usize {
        1
    }

    fn batch_elements(&self) -> usize {
        BATCH_ELEMENTS
    }

    fn zeros(&self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Device(self.device.zeros(rows * cols)),
            rows,
            cols,
        }
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Device(self.device.upload(bytemuck::cast_slice(&values))),
            rows: values.len() / cols,
            cols,
        }
    }

    async fn read_each(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>> {
        let sources = Vec::from_iter(matrices.iter().map(|matrix| Prefix {
            buffer: on_device(&matrix.buffer),
            words: matrix.elements(),
        }));
        let largest = sources
            .iter()
            .map(|source| source.words)
            .fold(1, usize::max);
        let sources_a_wait = (WORDS_A_WAIT / largest).max(1);
        let mut values = Vec::new();
        for sources in sources.chunks(sources_a_wait) {
            values.extend(self.device.read(sources).await?);
        }
        Ok(values)
    }

    fn copy(&self, source: View) -> Matrix {
        let mut output = self.allocate(source.layout.rows, source.layout.cols);
        self.copy_into(output.view_mut(), source);
        output
    }

    fn copy_into(&self, target: ViewMut, source: View) {
        self.gather(target, source, None);
    }

    fn gather_rows(&self, source: View, rows: &[u32]) -> Matrix {
        let mut output = self.allocate(rows.len(), source.layout.cols);
        let order = self.upload_indices(rows);
        self.gather(output.view_mut(), source, Some(&order));
        output
    }

    fn mirror_upper(&self, matrix: &mut Matrix) {
        let params = MirrorUpperParams {
            size: matrix.rows as u32,
        };
        let call = shaders::MIRROR_UPPER.with(&params);
        self.run(call, &[&matrix.buffer], matrix.elements());
    }

    fn gemm_to(&self, _: Accuracy, output: ViewMut, update: Update, left: View, right: View) {
        self.gemm_batches(output, update, left, right, Batches::SINGLE);
    }

    fn product(&self, left: View, right: View) -> Matrix {
        let mut output = self.allocate(left.layout.rows, right.layout.cols);
        self.gemm(output.view_mut(), Update::Set, left, right);
        output
    }

    fn hadamard(&self, matrix: Matrix, dense: &Matrix, _power: usize) -> Matrix {
        (self as &dyn Backend).mix_runs(&matrix, dense.view())
    }

    fn combine(&self, target: &mut Matrix, how: Combine, other: &Matrix) {
        let count = target.elements();
        assert!(count.is_multiple_of(other.elements()));
        let (operation, factor) = match how {
            Combine::Add(factor) => (CombineParams::ADD, factor),
            Combine::Multiply => (CombineParams::MULTIPLY, 0.0),
        };
        let params = CombineParams {
            count: count as u32,
            period: other.elements() as u32,
            operation,
            factor,
        };
        let buffers = [&other.buffer, &target.buffer];
        self.run(shaders::COMBINE.with(&params), &buffers, count);
    }

    fn activate(&self, matrix: &mut Matrix, function: Function) {
        let count = matrix.elements();
        let params = ActivateParams {
            count: count as u32,
            function: match function {
                Function::Sigmoid => ActivateParams::SIGMOID,
                Function::Elu => ActivateParams::ELU,
                Function::Gelu => ActivateParams::GELU,
                Function::TanhGelu => ActivateParams::TANH_GELU,
            },
        };
        self.run(shaders::ACTIVATE.with(&params), &[&matrix.buffer], count);
    }

    fn best_columns(&self, scores: &Matrix, codes: &mut Matrix, column: usize) {
        let params = BestColumnsParams {
            rows: scores.rows as u32,
            cols: scores.cols as u32,
            code_cols: codes.cols as u32,
            column: column as u32,
        };
        let buffers = [&scores.buffer, &codes.buffer];
        self.run(shaders::BEST_COLUMNS.with(&params), &buffers, scores.rows);
    }

    fn add_rows(
        &self,
        target: &mut Matrix,
        factor: f32,
        table: &Matrix,
        codes: &Matrix,
        column: usize,
    ) {
        let params = AddRowsParams {
            count: target.elements() as u32,
            cols: table.cols as u32,
            code_cols: codes.cols as u32,
            column: column as u32,
            factor,
        };
        let buffers = [&table.buffer, &codes.buffer, &target.buffer];
        self.run(shaders::ADD_ROWS.with(&params), &buffers, target.elements());
    }

    fn normalize(&self, matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix {
        let output = self.allocate(matrix.rows, matrix.cols);
        let params = NormalizeParams {
            rows: matrix.rows as u32,
            cols: matrix.cols as u32,
            by_cols: by.cols as u32,
            epsilon,
        };
        let buffers = [&matrix.buffer, &by.buffer, &output.buffer];
        // A whole workgroup takes each row.
        let invocations = matrix.rows * GROUP;
        self.run(shaders::NORMALIZE.with(&params), &buffers, invocations);
        output
    }

    fn scale_runs(&self, matrix: &Matrix, table: View, swap_halves: bool) -> Matrix {
        let output = self.allocate(matrix.rows, matrix.cols);
        let count = matrix.elements();
        let run = table.layout.cols as u32;
        let params = ScaleRunsParams {
            count: count as u32,
            cols: matrix.cols as u32,
            run,
            shift: if swap_halves { run / 2 } else { 0 },
        };
        let buffers = [&matrix.buffer, table.buffer, &output.buffer];
        self.run(shaders::SCALE_RUNS.with(&params), &buffers, count);
        output
    }

    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix {
        // The shader always records extremes, so it needs somewhere to put them.
        let mut unwanted = self.allocate(1, 2);
        let (extremes, row) = extremes.unwrap_or((&mut unwanted, 0));
        attention::attention(self, &attention, extremes, row)
    }

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding) {
        let count = matrix.elements();
        let params = RoundToParams {
            encoding: EncodingParams::new(Some(encoding)),
            count: count as u32,
        };
        self.run(shaders::ROUND_TO.with(&params), &[&matrix.buffer], count);
    }

    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize) {
        /// Each invocation scans this many values, so that few atomic operations are needed.
        const VALUES_EACH: usize = 128;
        let count = matrix.elements();
        let invocations = count.div_ceil(VALUES_EACH).next_multiple_of(GROUP);
        let params = ObserveParams {
            count: count as u32,
            invocations: invocations as u32,
            row: row as u32,
        };
        let buffers = [&matrix.buffer, &extremes.buffer];
        self.run(shaders::OBSERVE.with(&params), &buffers, invocations);
    }

    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize) {
        let count = matrix.elements();
        let params = HistogramParams {
            count: count as u32,
            first_bin: (row * HISTOGRAM_BINS) as u32,
        };
        let buffers = [&matrix.buffer, &counts.buffer];
        self.run(shaders::HISTOGRAM.with(&params), &buffers, count);
    }

    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix) {
        let format = cache.encoding.format();
        let is_per_token = format == KvFormat::Int8PerToken;
        // A per-token cache chooses its own scales, and takes only the range of its codes from the grid.
        let grid = if is_per_token {
            Affine::symmetric(1.0, u8::MAX.into())
        } else {
            cache.encoding.grid()
        };
        let first_head = position * cache.heads();
        let heads = rows.rows * cache.heads();
        let params = CacheStoreParams {
            encoding: EncodingParams::affine(grid),
            first_head: first_head as u32,
            end_head: (first_head + heads) as u32,
            head_size: cache.head_size as u32,
            bits: format.code_bits() as u32,
            is_per_token: is_per_token.into(),
        };
        let buffers = [
            &rows.buffer,
            &cache.codes.buffer,
            &cache.token_scales.buffer,
        ];
        // An invocation takes a row of token scales. The heads may start partway through one, and so reach one more.
        let invocations = heads.div_ceil(KvCache::SCALE_ROW_HEADS) + 1;
        self.run(shaders::CACHE_STORE.with(&params), &buffers, invocations);
    }

    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix {
        let mut output = self.allocate(positions.next_multiple_of(ROWS_STEP), cache.width);
        output.rows = positions;
        let format = cache.encoding.format();
        let params = CacheLoadParams {
            heads: (positions * cache.heads()) as u32,
            head_size: cache.head_size as u32,
            bits: format.code_bits() as u32,
            is_per_token: (format == KvFormat::Int8PerToken).into(),
            scale: cache.encoding.grid().scale(),
        };
        let buffers = [
            &cache.codes.buffer,
            &cache.token_scales.buffer,
            &output.buffer,
        ];
        let call = shaders::CACHE_LOAD.with(&params);
        self.run(call, &buffers, output.elements());
        output
    }

    fn unpack(&self, packed: &PackedRows) -> Matrix {
        let PackedRows {
            format,
            inputs,
            codes,
            multipliers,
            scales,
        } = packed;
        let output = self.allocate(codes.rows, *inputs);
        let params = UnpackParams {
            rows: codes.rows as u32,
            inputs: *inputs as u32,
            code_words: codes.cols as u32,
            multiplier_words: multipliers.cols as u32,
            bits: format.bits() as u32,
            format: match format {
                WeightFormat::PerTensor(_) | WeightFormat::PerChannel(_) => UnpackParams::PLAIN,
                WeightFormat::Lpbq(_) => UnpackParams::BLOCKS,
                WeightFormat::Half => UnpackParams::FP16,
            },
            block: format.group_len().unwrap_or(*inputs) as u32,
        };
        let buffers = [
            &codes.buffer,
            &multipliers.buffer,
            &scales.buffer,
            &output.buffer,
        ];
        self.run(shaders::UNPACK.with(&params), &buffers, codes.elements());
        output
    }

    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32) {
        const ONE_GROUP: [usize; 3] = [1, 1, 1];
        let tile = matrix.part_mut(span.clone(), span);
        let params = FactorTileParams {
            tile: ViewParams::new(tile.layout),
            damping,
        };
        let call = shaders::FACTOR_TILE.with(&params);
        self.dispatch(call, &[tile.buffer], ONE_GROUP);
    }

    fn solve_panel(&self, panel: ViewMut, tile: &Matrix) {
        let params = SolvePanelParams {
            panel: ViewParams::new(panel.layout),
        };
        let call = shaders::SOLVE_PANEL.with(&params);
        self.run(call, &[&tile.buffer, panel.buffer], panel.layout.cols);
    }

    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix {
        let scales = self.zeros(Sweep::SCALES_ROWS, weights.cols);
        // A format with no blocks is searched as one block, whose multiplier is one.
        let (block, max_multiplier) = match format.group_len() {
            Some(block) => (block, MAX_MULTIPLIER),
            None => (weights.rows, 1),
        };
        let (lowest_code, highest_code) = format.code_range();
        let (least_share, most_share) = scale_search_range(format);
        let params = SearchScalesParams {
            inputs: weights.rows as u32,
            channels: weights.cols as u32,
            block: block as u32,
            max_multiplier: max_multiplier.into(),
            lowest_code,
            highest_code,
            least_share,
            most_share,
        };
        let buffers = [&weights.buffer, &pivots.buffer, &scales.buffer];
        self.run(shaders::SEARCH_SCALES.with(&params), &buffers, weights.cols);
        scales
    }

    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>) {
        let channels = sweep.weights.cols;
        let (lowest_code, highest_code) = sweep.format.code_range();
        let params = SweepPanelParams {
            tile: ViewParams::new(tile.layout),
            channels: channels as u32,
            start: span.start as u32,
            size: span.len() as u32,
            is_block: sweep.format.group_len().is_some().into(),
            lowest_code,
            highest_code,
        };
        let buffers = [
            &sweep.weights.buffer,
            tile.buffer,
            &sweep.carry.buffer,
            &sweep.scales.buffer,
            &sweep.multipliers.buffer,
        ];
        self.run(shaders::SWEEP_PANEL.with(&params), &buffers, channels);
    }

    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix {
        let words = words_for(order.len(), bits);
        let params = PackParams {
            count: order.len() as u32,
            channels: codes.cols as u32,
            words: words as u32,
            bits: bits as u32,
        };
        let order = self.upload_indices(order);
        let output = self.allocate(codes.cols, words);
        let buffers = [&codes.buffer, &order, &output.buffer];
        self.run(shaders::PACK.with(&params), &buffers, output.elements());
        output
    }
}
