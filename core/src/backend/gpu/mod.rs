//! The WebGPU backend. Each method fills in one shader's parameters; the arithmetic is in `shaders/`.

mod device;
mod shaders;

use std::cell::Cell;
use std::ops::Range;

use async_trait::async_trait;

use self::device::Device;
pub use self::device::DeviceBuffer;
use self::shaders::Shader;
use super::{
    Accuracy, Attention, Backend, Buffer, Combine, DeviceInfo, HISTOGRAM_BINS, KvCache, Layout,
    Matrix, PackedRows, Sweep, Update, View, ViewMut, scale_search_range,
};
use crate::Result;
use crate::graph::Function;
use crate::quant::{Affine, Encoding, KvFormat, MAX_MULTIPLIER, WeightFormat, words_for};

/// Invocations in a workgroup, and the side of a matrix product's tile.
const GROUP: usize = 64;
const MAX_GROUPS: usize = 65_535;
/// Attention takes as many queries at a time as keep its scores within this many values.
const SCORES_AT_ONCE: usize = 1 << 22;

/// Software adapters and real GPUs want different matrix products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tiling {
    Registers,
    Workgroup,
}

pub struct Gpu {
    device: Device,
    gemm: Shader,
    /// The arithmetic that matrix products have done so far.
    pub product_flops: Cell<u64>,
}

/// A shader's uniform, as words. Views and encodings come first, which keeps them aligned.
#[derive(Default)]
struct Params(Vec<u32>);

/// How an operand moves in a batch of products: by `stride`, once in every `period` products.
#[derive(Clone, Copy)]
struct Batch {
    stride: usize,
    period: usize,
}

const UNBATCHED: Batch = Batch {
    stride: 0,
    period: 1,
};

impl Params {
    fn integers<const N: usize>(mut self, values: [usize; N]) -> Self {
        self.0.extend(values.map(|value| value as u32));
        self
    }

    fn floats<const N: usize>(mut self, values: [f32; N]) -> Self {
        self.0.extend(values.map(f32::to_bits));
        self
    }

    fn view(
        self,
        Layout {
            offset,
            rows,
            cols,
            row_stride,
            col_stride,
        }: Layout,
        batch: Batch,
    ) -> Self {
        self.integers([
            offset,
            rows,
            cols,
            row_stride,
            col_stride,
            batch.stride,
            batch.period,
            0,
        ])
    }

    fn encoding(self, encoding: Option<Encoding>) -> Self {
        match encoding {
            None => self.integers([0; 4]),
            Some(Encoding::Affine(grid)) => {
                let zero_point = f32::from(grid.zero_point());
                self.integers([1]).floats([
                    grid.scale(),
                    -zero_point,
                    f32::from(grid.max_code()) - zero_point,
                ])
            }
            Some(Encoding::Half) => self.integers([2, 0, 0, 0]),
        }
    }

    fn cache(cache: &KvCache, position: usize, rows: usize) -> Self {
        let (format, heads) = (cache.encoding.format(), cache.width / cache.head_size);
        let per_token = format == KvFormat::Int8PerToken;
        let grid = if per_token {
            Affine::symmetric(1.0, u8::MAX.into())
        } else {
            cache.encoding.grid()
        };
        let params = Self::default().encoding(Some(Encoding::Affine(grid)));
        params.integers([
            position * heads,
            (position + rows) * heads,
            cache.head_size,
            format.code_bits(),
            per_token.into(),
        ])
    }
}

fn params() -> Params {
    Params::default()
}

impl Gpu {
    /// How often the host has waited for a result.
    pub fn waits(&self) -> u64 {
        self.device.waits.get()
    }

    /// Opens the best adapter, with the tiling that suits it unless one is given.
    pub async fn open(tiling: Option<Tiling>) -> Result<Self> {
        let device = Device::open().await?;
        let gemm = match tiling.unwrap_or(if device.info.software {
            Tiling::Registers
        } else {
            Tiling::Workgroup
        }) {
            Tiling::Registers => shaders::GEMM_REGISTERS,
            Tiling::Workgroup => shaders::GEMM_WORKGROUP,
        };
        Ok(Self {
            device,
            gemm,
            product_flops: Cell::new(0),
        })
    }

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

    fn dispatch(&self, shader: Shader, params: Params, buffers: &[&Buffer], groups: [usize; 3]) {
        let buffers: Vec<_> = buffers.iter().map(|buffer| on_device(buffer)).collect();
        self.device.dispatch(shader, &params.0, &buffers, groups);
    }

    /// Runs at least `invocations` invocations of a one-dimensional shader.
    fn run(&self, shader: Shader, params: Params, buffers: &[&Buffer], invocations: usize) {
        let groups = invocations.div_ceil(GROUP);
        let folds = groups.div_ceil(MAX_GROUPS).max(1);
        self.dispatch(shader, params, buffers, [groups.div_ceil(folds), folds, 1]);
    }

    fn gather(&self, output: ViewMut, source: View, order: Option<&Buffer>) {
        let params = params()
            .view(source.layout, UNBATCHED)
            .view(output.layout, UNBATCHED);
        let buffers = [source.buffer, order.unwrap_or(source.buffer), output.buffer];
        let elements = output.layout.rows * output.layout.cols;
        self.run(
            shaders::GATHER_ROWS,
            params.integers([order.is_some().into()]),
            &buffers,
            elements,
        );
    }

    /// `count` products, whose output, left and right operands move as `batches` says.
    fn gemm_batch(
        &self,
        output: ViewMut,
        update: Update,
        [left, right]: [View; 2],
        batches: [Batch; 3],
        count: usize,
    ) {
        let Layout { rows, cols, .. } = output.layout;
        assert_eq!(
            (rows, left.layout.cols, cols),
            (left.layout.rows, right.layout.rows, right.layout.cols)
        );
        let views = params()
            .view(output.layout, batches[0])
            .view(left.layout, batches[1])
            .view(right.layout, batches[2]);
        let params = match update {
            Update::Set => views.floats([1.0]).integers([1, 0]),
            Update::Add(factor) => views.floats([factor]).integers([0, 0]),
            Update::AddUpper(factor) => views.floats([factor]).integers([0, 1]),
        };
        let terms = rows as u64 * cols as u64 * (left.layout.cols * count) as u64;
        self.product_flops.update(|flops| {
            flops
                + if matches!(update, Update::AddUpper(_)) {
                    terms
                } else {
                    2 * terms
                }
        });
        let groups = [cols.div_ceil(GROUP), rows.div_ceil(GROUP), count];
        self.dispatch(
            self.gemm,
            params,
            &[left.buffer, right.buffer, output.buffer],
            groups,
        );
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
        self.device.dispatches.get()
    }

    fn batch_elements(&self) -> usize {
        1 << 22
    }

    fn zeros(&self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Device(self.device.zeros(rows * cols)),
            rows,
            cols,
        }
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Matrix {
        let buffer = Buffer::Device(self.device.upload(bytemuck::cast_slice(&values)));
        Matrix {
            buffer,
            rows: values.len() / cols,
            cols,
        }
    }

    async fn read_each(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>> {
        /// Far within a buffer's limit.
        const WORDS_A_WAIT: usize = 16 << 20;
        let (largest, mut values) = (
            matrices
                .iter()
                .map(|matrix| matrix.elements())
                .fold(1, usize::max),
            Vec::new(),
        );
        for matrices in matrices.chunks((WORDS_A_WAIT / largest).max(1)) {
            let sources = Vec::from_iter(
                matrices
                    .iter()
                    .map(|matrix| (on_device(&matrix.buffer), matrix.elements())),
            );
            values.extend(self.device.read(&sources).await?);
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
        self.gather(output.view_mut(), source, Some(&self.upload_indices(rows)));
        output
    }

    fn mirror_upper(&self, matrix: &mut Matrix) {
        self.run(
            shaders::MIRROR_UPPER,
            params().integers([matrix.rows]),
            &[&matrix.buffer],
            matrix.elements(),
        );
    }

    fn gemm_to(&self, _: Accuracy, output: ViewMut, update: Update, left: View, right: View) {
        self.gemm_batch(output, update, [left, right], [UNBATCHED; 3], 1);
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
        assert!(target.elements().is_multiple_of(other.elements()));
        let counts = params().integers([target.elements(), other.elements()]);
        let params = match how {
            Combine::Add(factor) => counts.integers([0]).floats([factor]),
            Combine::Multiply => counts.integers([1]),
        };
        self.run(
            shaders::COMBINE,
            params,
            &[&other.buffer, &target.buffer],
            target.elements(),
        );
    }

    fn activate(&self, matrix: &mut Matrix, function: Function) {
        let params = params().integers([matrix.elements(), function as usize]);
        self.run(
            shaders::ACTIVATE,
            params,
            &[&matrix.buffer],
            matrix.elements(),
        );
    }

    fn best_columns(&self, scores: &Matrix, codes: &mut Matrix, column: usize) {
        let params = params().integers([scores.rows, scores.cols, codes.cols, column]);
        self.run(
            shaders::BEST_COLUMNS,
            params,
            &[&scores.buffer, &codes.buffer],
            scores.rows,
        );
    }

    fn add_rows(
        &self,
        target: &mut Matrix,
        factor: f32,
        table: &Matrix,
        codes: &Matrix,
        column: usize,
    ) {
        let params = params()
            .integers([target.elements(), table.cols, codes.cols, column])
            .floats([factor]);
        self.run(
            shaders::ADD_ROWS,
            params,
            &[&table.buffer, &codes.buffer, &target.buffer],
            target.elements(),
        );
    }

    fn normalize(&self, matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix {
        let output = self.allocate(matrix.rows, matrix.cols);
        let params = params()
            .integers([matrix.rows, matrix.cols, by.cols])
            .floats([epsilon]);
        self.run(
            shaders::NORMALIZE,
            params,
            &[&matrix.buffer, &by.buffer, &output.buffer],
            matrix.rows * GROUP,
        );
        output
    }

    fn scale_runs(&self, matrix: &Matrix, table: View, swap_halves: bool) -> Matrix {
        let output = self.allocate(matrix.rows, matrix.cols);
        let shift = if swap_halves {
            table.layout.cols / 2
        } else {
            0
        };
        let params = params().integers([matrix.elements(), matrix.cols, table.layout.cols, shift]);
        self.run(
            shaders::SCALE_RUNS,
            params,
            &[&matrix.buffer, table.buffer, &output.buffer],
            matrix.elements(),
        );
        output
    }

    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix {
        let Attention {
            queries,
            keys,
            values,
            head_size,
            window,
            encodings,
        } = attention;
        let (heads, past) = (queries.cols / head_size, keys.rows - queries.rows);
        let own_head = Batch {
            stride: head_size,
            period: 1,
        };
        let shared_head = Batch {
            stride: head_size,
            period: queries.cols / keys.cols,
        };
        let mut unwanted = self.allocate(1, 2);
        let (extremes, extremes_row) = extremes.unwrap_or((&mut unwanted, 0));
        let mut output = self.allocate(queries.rows, queries.cols);
        // Taking queries in chunks also skips most of the masked half.
        let chunk = (SCORES_AT_ONCE / (heads * keys.rows))
            .clamp(1, 2 * GROUP)
            .min(queries.rows);
        let mut scratch = self.allocate(heads * keys.rows.next_multiple_of(GROUP), chunk);
        for start in (0..queries.rows).step_by(chunk) {
            let span = start..queries.rows.min(start + chunk);
            let seen = (past + span.start + 1).saturating_sub(window)..past + span.end;
            let (visible, count) = (seen.len(), span.len());
            let (layout, per_head) = (
                Layout::dense(visible, count),
                Batch {
                    stride: visible * count,
                    period: 1,
                },
            );
            let operands = [
                keys.view().part(seen.clone(), 0..head_size),
                queries.view().part(span.clone(), 0..head_size).transposed(),
            ];
            let scores = ViewMut {
                buffer: &mut scratch.buffer,
                layout,
            };
            self.gemm_batch(
                scores,
                Update::Set,
                operands,
                [per_head, shared_head, own_head],
                heads,
            );
            let params = params()
                .encoding(encodings.map(|both| both.0))
                .encoding(encodings.map(|both| both.1));
            let params =
                params.integers([heads, visible, count, window.min(visible), extremes_row]);
            self.run(
                shaders::SOFTMAX,
                params,
                &[&scratch.buffer, &extremes.buffer],
                heads * count,
            );
            let probabilities = View {
                buffer: &scratch.buffer,
                layout,
            }
            .transposed();
            let operands = [probabilities, values.view().part(seen, 0..head_size)];
            let mixed = output.part_mut(span, 0..head_size);
            self.gemm_batch(
                mixed,
                Update::Set,
                operands,
                [own_head, per_head, shared_head],
                heads,
            );
        }
        output
    }

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding) {
        let params = params()
            .encoding(Some(encoding))
            .integers([matrix.elements()]);
        self.run(
            shaders::ROUND_TO,
            params,
            &[&matrix.buffer],
            matrix.elements(),
        );
    }

    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize) {
        const VALUES_EACH: usize = 128;
        let threads = matrix
            .elements()
            .div_ceil(VALUES_EACH)
            .next_multiple_of(GROUP);
        let params = params().integers([matrix.elements(), threads, row]);
        self.run(
            shaders::OBSERVE,
            params,
            &[&matrix.buffer, &extremes.buffer],
            threads,
        );
    }

    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize) {
        let params = params().integers([matrix.elements(), row * HISTOGRAM_BINS]);
        self.run(
            shaders::HISTOGRAM,
            params,
            &[&matrix.buffer, &counts.buffer],
            matrix.elements(),
        );
    }

    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix) {
        let buffers = [
            &rows.buffer,
            &cache.codes.buffer,
            &cache.token_scales.buffer,
        ];
        let invocations = (rows.elements() / cache.head_size).div_ceil(4) + 1;
        self.run(
            shaders::CACHE_STORE,
            Params::cache(cache, position, rows.rows),
            &buffers,
            invocations,
        );
    }

    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix {
        // Rounded up, so that the steps of a generation reuse a few buffers rather than each making its own.
        let output = Matrix {
            rows: positions,
            ..self.allocate(positions.next_multiple_of(GROUP), cache.width)
        };
        let buffers = [
            &cache.codes.buffer,
            &cache.token_scales.buffer,
            &output.buffer,
        ];
        self.run(
            shaders::CACHE_LOAD,
            Params::cache(cache, 0, positions),
            &buffers,
            output.elements(),
        );
        output
    }

    fn unpack(&self, packed: &PackedRows) -> Matrix {
        let PackedRows {
            format,
            inputs,
            ref codes,
            ref multipliers,
            ref scales,
        } = *packed;
        let output = self.allocate(codes.rows, inputs);
        let params = params().integers([codes.rows, inputs, codes.cols, multipliers.cols]);
        let params = params.integers([
            format.bits(),
            format.block().unwrap_or(0),
            (format == WeightFormat::Half).into(),
        ]);
        let buffers = [
            &codes.buffer,
            &multipliers.buffer,
            &scales.buffer,
            &output.buffer,
        ];
        self.run(shaders::UNPACK, params, &buffers, codes.elements());
        output
    }

    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32) {
        let tile = matrix.part_mut(span.clone(), span);
        let params = params().view(tile.layout, UNBATCHED).floats([damping]);
        self.dispatch(shaders::FACTOR_TILE, params, &[tile.buffer], [1; 3]);
    }

    fn solve_panel(&self, panel: ViewMut, tile: &Matrix) {
        let params = params().view(panel.layout, UNBATCHED);
        self.run(
            shaders::SOLVE_PANEL,
            params,
            &[&tile.buffer, panel.buffer],
            panel.layout.cols,
        );
    }

    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix {
        let scales = self.zeros(3, weights.cols);
        let (block, top) = format
            .block()
            .map_or((weights.rows, 1), |block| (block, MAX_MULTIPLIER));
        let params = params()
            .floats(format.code_range().into())
            .floats(scale_search_range(format).into());
        let params = params
            .integers([weights.rows, weights.cols, block])
            .floats([top.into()]);
        let buffers = [&weights.buffer, &pivots.buffer, &scales.buffer];
        self.run(shaders::SEARCH_SCALES, params, &buffers, weights.cols);
        scales
    }

    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>) {
        let Sweep {
            format,
            weights,
            carry,
            scales,
            multipliers,
        } = &*sweep;

        let params = params()
            .view(tile.layout, UNBATCHED)
            .floats(format.code_range().into());
        let params = params.integers([
            weights.cols,
            span.start,
            span.len(),
            format.block().is_some().into(),
        ]);
        let buffers = [
            &weights.buffer,
            tile.buffer,
            &carry.buffer,
            &scales.buffer,
            &multipliers.buffer,
        ];
        self.run(shaders::SWEEP_PANEL, params, &buffers, weights.cols);
    }

    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix {
        let params =
            params().integers([order.len(), codes.cols, words_for(order.len(), bits), bits]);
        let (order, output) = (
            self.upload_indices(order),
            self.allocate(codes.cols, words_for(order.len(), bits)),
        );
        self.run(
            shaders::PACK,
            params,
            &[&codes.buffer, &order, &output.buffer],
            output.elements(),
        );
        output
    }
}
