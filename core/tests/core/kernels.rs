//! Every GPU kernel against its CPU twin or a naive reference, at sizes below, on and past the edges of tiles.

use std::ops::Range;

use hexquant_core::backend::cpu::{Cpu, share_threads};
use hexquant_core::backend::gpu::{Gpu, Tiling};
use hexquant_core::backend::{
    Accuracy, Attention, Backend, Combine, HISTOGRAM_BINS, Matrix, Sweep, TILE, Update, View,
};
use hexquant_core::calibrate::{Cholesky, Scaling};
use hexquant_core::graph::{Basis, Function, Mask, sylvester_size};
use hexquant_core::quant::{
    Affine, BlockSize, CacheEncoding, Encoding, KvFormat, PackedWeight, WeightBits, WeightFormat,
};
use pollster::block_on;
use rayon::prelude::*;

use crate::support::*;

/// Each shape is a count of rows and a count of columns.
const SHAPES: [(usize, usize); 5] = [(1, 1), (3, 7), (64, 64), (65, 130), (200, 33)];
pub const FORMATS: [WeightFormat; 6] = [
    WeightFormat::Lpbq(BlockSize::B16),
    WeightFormat::Lpbq(BlockSize::B32),
    WeightFormat::Lpbq(BlockSize::B64),
    WeightFormat::PerChannel(WeightBits::Four),
    WeightFormat::PerChannel(WeightBits::Eight),
    WeightFormat::PerChannel(WeightBits::Sixteen),
];

fn matrix(backend: &dyn Backend, seed: u64, rows: usize, cols: usize) -> Matrix {
    backend.upload(noise(seed, rows * cols), cols)
}

fn read(backend: &dyn Backend, matrix: &Matrix) -> Vec<f32> {
    block_on(backend.read(matrix)).unwrap()
}

/// One result of a kernel, as each backend computed it.
struct Twins {
    case: usize,
    cpu: Vec<f32>,
    gpu: Vec<f32>,
}

fn twins(kernel: impl Fn(&dyn Backend) -> Vec<Matrix>) -> Vec<Twins> {
    let run = |backend: &dyn Backend| {
        let results = Vec::from_iter(kernel(backend).iter().map(|result| read(backend, result)));
        assert_eq!(backend.dispatches() > 0, backend.info().backend == "gpu");
        results
    };
    let on_cpu = run(&*cpu());
    let on_gpu = run(&*gpu(Tiling::Registers));
    let pairs = on_cpu.into_iter().zip(on_gpu).enumerate();
    pairs
        .map(|(case, (cpu, gpu))| Twins { case, cpu, gpu })
        .collect()
}

#[track_caller]
fn assert_close(tolerance: f32, kernel: impl Fn(&dyn Backend) -> Vec<Matrix>) {
    for Twins { case, cpu, gpu } in twins(kernel) {
        let difference = largest_difference(&cpu, &gpu);
        assert!(
            difference <= tolerance,
            "case {case} differs by {difference}"
        );
    }
}

#[track_caller]
fn assert_same_bits(kernel: impl Fn(&dyn Backend) -> Vec<Matrix>) {
    for Twins { case, cpu, gpu } in twins(kernel) {
        let cpu: &[u32] = bytemuck::cast_slice(&cpu);
        let gpu: &[u32] = bytemuck::cast_slice(&gpu);
        assert_eq!(cpu, gpu, "case {case}");
    }
}

/// Turns a kernel of one matrix into one that runs on a matrix of each of the `SHAPES`.
fn each_shape(
    kernel: impl Fn(&dyn Backend, Matrix) -> Matrix,
) -> impl Fn(&dyn Backend) -> Vec<Matrix> {
    move |backend| {
        let run = |(rows, cols)| kernel(backend, matrix(backend, 1, rows, cols));
        SHAPES.map(run).into()
    }
}

#[derive(Clone, Copy, Debug)]
struct GemmCase {
    rows: usize,
    depth: usize,
    cols: usize,
    transpose_left: bool,
    transpose_right: bool,
    update: Update,
}

fn gemm_cases() -> Vec<GemmCase> {
    let sizes = [
        (1, 1, 1),
        (1, 70, 9),
        (5, 3, 17),
        (6, 16, 16),
        (64, 64, 64),
        (49, 401, 193),
        (130, 17, 130),
        (200, 800, 200),
    ];
    let transposes = [(false, false), (true, false), (false, true), (true, true)];
    let mut cases = Vec::new();
    for (rows, depth, cols) in sizes {
        for update in [Update::Set, Update::Add(-0.5), Update::AddUpper(2.0)] {
            for (transpose_left, transpose_right) in transposes {
                cases.push(GemmCase {
                    rows,
                    depth,
                    cols,
                    transpose_left,
                    transpose_right,
                    update,
                });
            }
        }
    }
    cases
}

fn view(matrix: &Matrix, transpose: bool) -> View<'_> {
    if transpose {
        matrix.view().transposed()
    } else {
        matrix.view()
    }
}

fn check_gemm(backend: &dyn Backend, accuracy: Accuracy, case: GemmCase) {
    let GemmCase {
        rows,
        depth,
        cols,
        update,
        ..
    } = case;
    // Each operand is a part of a larger matrix, so offsets and strides are tested too.
    let side = rows.max(depth).max(cols) + 3;
    let left_values = noise(1, side * side);
    let right_values = noise(2, side * side);
    let before = noise(3, side * side);
    let left = backend.upload(left_values.clone(), side);
    let right = backend.upload(right_values.clone(), side);
    let mut output = backend.upload(before.clone(), side);
    let left = view(&left, case.transpose_left).part(1..1 + rows, 2..2 + depth);
    let right = view(&right, case.transpose_right).part(3..3 + depth, 0..cols);
    let output_rows = 2..2 + rows;
    let output_cols = 1..1 + cols;
    let target = output.part_mut(output_rows.clone(), output_cols.clone());
    backend.gemm_to(accuracy, target, update, left, right);

    let product = |row, col| -> f32 {
        let left = |step| left_values[left.layout.index(row, step)];
        let right = |step| right_values[right.layout.index(step, col)];
        (0..depth).map(|step| left(step) * right(step)).sum()
    };
    let tolerance = match accuracy {
        Accuracy::Float => 2e-3,
        // Steps of `sqrt(depth) / 32,000`, doubled by the update, leave a standard error of `2.6e-5 * depth`.
        Accuracy::Rough => 2e-4 * depth as f32,
    };
    for (index, found) in read(backend, &output).into_iter().enumerate() {
        let row = index / side;
        let col = index % side;
        let mut expected = before[index];
        if output_rows.contains(&row) && output_cols.contains(&col) {
            let row = row - output_rows.start;
            let col = col - output_cols.start;
            expected = match update {
                Update::Set => product(row, col),
                Update::AddUpper(_) if col < row => continue,
                Update::Add(factor) | Update::AddUpper(factor) => {
                    expected + factor * product(row, col)
                }
            };
        }
        assert!(
            (found - expected).abs() < tolerance,
            "{case:?}, at {row}, {col}"
        );
    }
}

#[test]
fn every_gemm_matches_a_naive_product() {
    for (backend, accuracy) in [
        (cpu(), Accuracy::Float),
        (gpu(Tiling::Registers), Accuracy::Float),
        (gpu(Tiling::Workgroup), Accuracy::Float),
        (cpu(), Accuracy::Rough),
    ] {
        for case in gemm_cases() {
            check_gemm(&*backend, accuracy, case);
        }
    }
}

#[test]
fn a_rough_product_keeps_its_digits_at_any_scale_and_passes_on_what_is_not_finite() {
    const ROWS: usize = 40;
    const DEPTH: usize = 1537;
    let mut values = noise(1, ROWS * DEPTH);
    for (row, scale) in values.chunks_mut(DEPTH).zip([0.0, 1e-9, 1e9, f32::NAN]) {
        for value in row {
            *value *= scale;
        }
    }
    // The next row has one outlier, and the one after it has the largest product with itself that there can be.
    values[4 * DEPTH] = 1e4;
    values[5 * DEPTH..6 * DEPTH].fill(-3.0);

    let matrix = Cpu.upload(values, DEPTH);
    let left = matrix.view();
    let right = left.transposed();
    let mut found = Cpu.zeros(ROWS, ROWS);
    Cpu.gemm_to(Accuracy::Rough, found.view_mut(), Update::Set, left, right);
    let found = read(&Cpu, &found);
    let expected = read(&Cpu, &Cpu.product(left, right));

    let length = |row: usize| expected[row * ROWS + row].sqrt();
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let tolerance = 2e-3 * length(index / ROWS) * length(index % ROWS);
        let is_close = (found - expected).abs() <= tolerance;
        let are_both_nan = found.is_nan() && expected.is_nan();
        assert!(is_close || are_both_nan, "{index}: {found}");
    }
}

#[test]
fn a_hadamard_by_its_factors_is_the_dense_one() {
    const SIZES: [usize; 11] = [2, 4, 12, 24, 48, 64, 112, 144, 192, 240, 256];
    assert_close(1e-5, |backend| {
        let mix = |size| {
            let dense = backend.upload(Basis::hadamard_matrix(size), size);
            let runs = matrix(backend, 1, 51, 3 * size);
            backend.hadamard(runs, &dense, sylvester_size(size))
        };
        SIZES.map(mix).into()
    });
}

#[test]
fn copies_and_gathers() {
    assert_same_bits(each_shape(|backend, x| backend.copy(x.view().transposed())));
    assert_same_bits(each_shape(|backend, x| {
        backend.copy(x.view().part(x.rows / 2..x.rows, x.cols / 3..x.cols))
    }));
    assert_same_bits(each_shape(|backend, x| {
        let rows = x.rows as u32;
        backend.gather_rows(x.view(), &[rows - 1, 0, rows / 2, 0])
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut square = matrix(backend, 2, x.rows, x.rows);
        backend.mirror_upper(&mut square);
        square
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut target = matrix(backend, 2, x.cols + 3, x.rows + 2);
        let part = target.part_mut(3..x.cols + 3, 1..x.rows + 1);
        backend.copy_into(part, x.view().transposed());
        target
    }));
}

#[test]
fn a_dispatch_too_long_for_one_dimension_reaches_every_element() {
    assert_same_bits(|backend| {
        let large = matrix(backend, 1, 2051, 2053);
        vec![backend.copy(large.view().transposed())]
    });
}

#[test]
fn threads_can_share_a_backend() {
    const THREADS: usize = 4;
    const UPLOADS: usize = 200;
    const COLS: usize = 8;
    // Every buffer has the same size, so the GPU's pool hands each from thread to thread.
    let add_up = |backend: &dyn Backend, value: f32| {
        let mut total = backend.zeros(1, COLS);
        for _ in 0..UPLOADS {
            let term = backend.upload(vec![value; COLS], COLS);
            backend.combine(&mut total, Combine::Add(1.0), &term);
        }
        total
    };
    let gpu = block_on(Gpu::open(None)).unwrap();
    for backend in [&Cpu as &dyn Backend, &gpu] {
        std::thread::scope(|scope| {
            let start = |thread| scope.spawn(move || add_up(backend, thread as f32));
            let running = Vec::from_iter((0..THREADS).map(start));
            for (thread, running) in running.into_iter().enumerate() {
                let total = read(backend, &running.join().unwrap());
                assert_eq!(total, [(thread * UPLOADS) as f32; COLS]);
            }
        });
    }
}

/// The bits that the CPU's threaded kernels give, at sizes that several threads would divide.
fn threaded_results() -> Vec<u32> {
    const ROWS: usize = 401;
    const DEPTH: usize = 300;
    let input = matrix(&Cpu, 1, ROWS, DEPTH);
    let left = input.view();
    let mut results = vec![Cpu.normalize(&input, &input, 1e-5)];
    for accuracy in [Accuracy::Float, Accuracy::Rough] {
        for update in [Update::Set, Update::AddUpper(0.5)] {
            let mut output = Cpu.zeros(ROWS, ROWS);
            Cpu.gemm_to(accuracy, output.view_mut(), update, left, left.transposed());
            results.push(output);
        }
    }
    for case in attention_cases(Mask::Causal) {
        results.extend(case.run(&Cpu, None));
    }
    let values = results.iter().flat_map(|result| read(&Cpu, result));
    values.map(f32::to_bits).collect()
}

#[test]
fn neither_threads_nor_streams_change_a_bit() {
    let pool = |threads| {
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
        builder.build().unwrap()
    };
    let expected = pool(1).install(threaded_results);
    for (threads, streams) in [(2, 1), (2, 2), (5, 1), (5, 2)] {
        pool(threads).install(|| {
            assert_eq!(Cpu.threads(), threads);
            (0..streams).into_par_iter().for_each(|_| {
                let found = share_threads(streams, threaded_results);
                assert!(found == expected, "{streams} streams on {threads} threads");
            });
        });
    }
}

#[test]
fn combining() {
    for how in [Combine::Add(1.0), Combine::Add(-0.5), Combine::Multiply] {
        let combine = each_shape(|backend, mut x| {
            let whole = matrix(backend, 2, x.rows, x.cols);
            backend.combine(&mut x, how, &whole);
            let row = matrix(backend, 3, 1, x.cols);
            backend.combine(&mut x, how, &row);
            x
        });
        assert_close(1e-6, combine);
    }
}

#[test]
fn activations() {
    let mut values = noise(1, 100);
    values.extend([-1e30, -100.0, -20.0, 0.0, 20.0, 100.0, 1e30]);
    for function in [
        Function::Sigmoid,
        Function::Elu,
        Function::Gelu,
        Function::TanhGelu,
    ] {
        assert_close(1e-6, |backend| {
            let mut x = backend.upload(values.clone(), 1);
            backend.activate(&mut x, function);
            vec![x]
        });
    }
}

#[test]
fn searching_and_looking_up_a_codebook() {
    const WIDTH: usize = 5;
    const COLUMN: usize = 1;
    assert_same_bits(each_shape(|backend, scores| {
        let mut codes = backend.zeros(scores.rows, 3);
        backend.best_columns(&scores, &mut codes, COLUMN);
        let mut sums = matrix(backend, 2, scores.rows, WIDTH);
        let table = matrix(backend, 3, scores.cols, WIDTH);
        backend.add_rows(&mut sums, -1.0, &table, &codes, COLUMN);
        sums
    }));
}

#[test]
fn normalizing() {
    let normalize = each_shape(|backend, x| {
        let by = matrix(backend, 2, x.rows, 77);
        backend.normalize(&x, &by, 1e-5)
    });
    assert_close(1e-5, normalize);
}

#[test]
fn scaling_runs() {
    assert_close(1e-6, |backend| {
        let scale = |(rows, heads, head_size, swap_halves)| {
            let x = matrix(backend, 1, rows, heads * head_size);
            let table = matrix(backend, 2, rows, head_size);
            backend.scale_runs(&x, table.view(), swap_halves)
        };
        let cases = [(1, 1, 4, true), (67, 3, 12, true), (67, 3, 12, false)];
        cases.map(scale).into()
    });
}

#[test]
fn rounding() {
    let mut values = noise(1, 999);
    values.extend([0.0, 1e-9, 3e-6, -7e-5, 65519.0, -1e9]);
    for encoding in [
        Encoding::Affine(Affine::spanning(-1.0, 2.0, 255)),
        Encoding::Affine(Affine::symmetric(2.5, u16::MAX)),
        Encoding::Affine(Affine::unit(u16::MAX)),
        Encoding::Half,
    ] {
        assert_close(0.0, |backend| {
            let mut x = backend.upload(values.clone(), 5);
            backend.round_to(&mut x, encoding);
            vec![x]
        });
    }
}

#[test]
fn observing() {
    assert_same_bits(each_shape(|backend, x| {
        let mut extremes = backend.upload(vec![0.0, 0.0, 0.5, 0.5], 2);
        backend.observe(&x, &mut extremes, 1);
        let with_infinity = backend.upload(vec![1.0, f32::INFINITY, -2.0], 3);
        backend.observe(&with_infinity, &mut extremes, 0);
        extremes
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut counts = backend.zeros(2, HISTOGRAM_BINS);
        backend.histogram(&x, &mut counts, 1);
        counts
    }));
}

#[derive(Clone, Copy, Debug)]
struct AttentionCase {
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    head_size: usize,
    mask: Mask,
}

/// The row of a matrix of extremes that attention is asked to widen.
const EXTREMES_ROW: usize = 1;

fn attention_cases(mask: Mask) -> Vec<AttentionCase> {
    let case = |queries, keys, heads, key_heads, head_size| AttentionCase {
        queries,
        keys,
        heads,
        key_heads,
        head_size,
        mask,
    };
    let mut cases = vec![
        case(1, 1, 1, 1, 4),
        case(1, 71, 6, 2, 16),
        case(33, 38, 3, 3, 12),
        case(130, 130, 9, 3, 64),
        case(129, 329, 4, 1, 8),
    ];
    if mask == Mask::Full {
        // Only this mask allows more queries than keys.
        cases.push(case(5, 1, 2, 1, 4));
        cases.push(case(131, 17, 4, 2, 8));
    }
    cases
}

impl AttentionCase {
    /// The queries, the keys and the values.
    fn inputs(self, backend: &dyn Backend) -> [Matrix; 3] {
        let key_width = self.key_heads * self.head_size;
        [
            matrix(backend, 1, self.queries, self.heads * self.head_size),
            matrix(backend, 2, self.keys, key_width),
            matrix(backend, 3, self.keys, key_width),
        ]
    }

    /// Returns the output, and a matrix with the extremes of the scores.
    fn run(self, backend: &dyn Backend, encodings: Option<(Encoding, Encoding)>) -> [Matrix; 2] {
        let [queries, keys, values] = &self.inputs(backend);
        let attention = Attention {
            queries,
            keys,
            values,
            head_size: self.head_size,
            mask: self.mask,
            cap: None,
            encodings,
        };
        let mut extremes = backend.zeros(2, 2);
        let output = backend.attention(attention, Some((&mut extremes, EXTREMES_ROW)));
        [output, extremes]
    }

    fn sees(self, query: usize, key: usize) -> bool {
        let position = || self.keys - self.queries + query;
        match self.mask {
            Mask::Causal => key <= position(),
            Mask::Sliding(window) => key <= position() && position() - key < window,
            Mask::Full => true,
        }
    }

    /// Computes what `run` returns from the definition, in f64.
    fn naive(self) -> [Vec<f32>; 2] {
        let [queries, keys, values] = self.inputs(&Cpu).map(|input| read(&Cpu, &input));
        let queries = Vec::from_iter(queries.chunks(self.head_size));
        let keys = Vec::from_iter(keys.chunks(self.head_size));
        let values = Vec::from_iter(values.chunks(self.head_size));
        let mut output = Vec::new();
        let mut lowest = 0.0_f64;
        let mut highest = 0.0_f64;
        for query in 0..self.queries {
            for head in 0..self.heads {
                let key_head = head / (self.heads / self.key_heads);
                let mut mixed = vec![0.0; self.head_size];
                let mut total_weight = 0.0;
                for key in (0..self.keys).filter(|&key| self.sees(query, key)) {
                    let key_index = key * self.key_heads + key_head;
                    let score = dot(queries[query * self.heads + head], keys[key_index]);
                    lowest = lowest.min(score);
                    highest = highest.max(score);
                    let weight = score.exp();
                    total_weight += weight;
                    for (mixed, &value) in mixed.iter_mut().zip(values[key_index]) {
                        *mixed += weight * f64::from(value);
                    }
                }
                output.extend(mixed.iter().map(|mixed| (mixed / total_weight) as f32));
            }
        }
        let mut extremes = [[0.0; 2]; 2];
        extremes[EXTREMES_ROW] = [-lowest as f32, highest as f32];
        [output, extremes.concat()]
    }
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    let terms = left.iter().zip(right);
    terms.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn attention_under_each_mask_matches_its_definition() {
    let backends = [cpu(), gpu(Tiling::Registers), gpu(Tiling::Workgroup)];
    let masks = [
        Mask::Causal,
        Mask::Sliding(1),
        Mask::Sliding(20),
        Mask::Sliding(150),
        Mask::Full,
    ];
    for case in masks.into_iter().flat_map(attention_cases) {
        let expected = case.naive();
        for backend in &backends {
            let found = case.run(&**backend, None);
            for (found, expected) in found.iter().zip(&expected) {
                let difference = largest_difference(&read(&**backend, found), expected);
                let name = backend.info();
                assert!(
                    difference <= 5e-5,
                    "on {name}, {case:?} differs by {difference}"
                );
            }
        }
    }
}

#[test]
fn attention_agrees_with_its_twin() {
    let scores = Encoding::Affine(Affine::spanning(-60.0, 40.0, u16::MAX));
    let probabilities = Encoding::Affine(Affine::unit(u16::MAX));
    let rounded = Some((scores, probabilities));
    for (encodings, mask, tolerance) in [
        (None, Mask::Causal, 5e-5),
        (None, Mask::Sliding(20), 5e-5),
        (rounded, Mask::Sliding(150), 3e-3),
        (rounded, Mask::Full, 3e-3),
    ] {
        assert_close(tolerance, |backend| {
            let cases = attention_cases(mask).into_iter();
            cases
                .flat_map(|case| case.run(backend, encodings))
                .collect()
        });
    }
}

#[test]
fn caches() {
    for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
        let max_code = format.precision().max_code().unwrap();
        let encoding = CacheEncoding::new(format, Affine::symmetric(2.0, max_code)).unwrap();
        assert_close(0.0, |backend| {
            let store_and_load = |(heads, head_size)| {
                let width = heads * head_size;
                let mut cache = backend.new_cache(encoding, 80, width, head_size);
                backend.cache_store(&mut cache, 0, &matrix(backend, 1, 70, width));
                // This overwrites one position. Those before it must keep their codes and scales.
                backend.cache_store(&mut cache, 66, &matrix(backend, 2, 1, width));
                backend.cache_load(&cache, 67)
            };
            [(1, 4), (3, 12), (5, 64)].map(store_and_load).into()
        });
    }
}

/// A well-conditioned matrix whose upper half serves as a Cholesky factor.
fn factor(backend: &dyn Backend, size: usize) -> Matrix {
    let mut values = noise(9, size * size);
    for (index, value) in values.iter_mut().enumerate() {
        let is_diagonal = index / size == index % size;
        if is_diagonal {
            *value += 4.0;
        } else {
            *value /= 8.0;
        }
    }
    backend.upload(values, size)
}

#[test]
fn cholesky_kernels() {
    assert_close(1e-5, |backend| {
        let mut results = Vec::new();
        for size in [1, 7, TILE] {
            let mut square = factor(backend, size + 5);
            backend.factor_tile(&mut square, 3..3 + size, 0.1);
            results.push(square);

            let mut panel = matrix(backend, 1, size + 2, 100);
            backend.solve_panel(panel.part_mut(1..1 + size, 7..98), &factor(backend, size));
            results.push(panel);
        }
        results
    });
}

/// A count of inputs that a format allows. A format with no blocks gets one that fills no tile or word.
fn inputs_for(format: WeightFormat) -> usize {
    if format.group_len().is_some() {
        192
    } else {
        77
    }
}

fn search_scales(backend: &dyn Backend, format: WeightFormat, channels: usize) -> Matrix {
    let inputs = inputs_for(format);
    let weights = matrix(backend, 1, inputs, channels);
    let pivots = backend.copy(factor(backend, inputs).view().diagonal());
    backend.search_scales(&weights, &pivots, format)
}

fn sweep(backend: &dyn Backend, format: WeightFormat, channels: usize) -> Sweep {
    let inputs = inputs_for(format);
    let panel_rows = format.group_len().unwrap_or(TILE);
    // Every backend starts from the CPU's scales, so that a near tie in the search can't part them.
    let scales = read(&Cpu, &search_scales(&Cpu, format, channels));
    let mut sweep = Sweep {
        format,
        weights: matrix(backend, 1, inputs, channels),
        carry: matrix(backend, 2, inputs, channels),
        scales: backend.upload(scales, channels),
        multipliers: backend.zeros(inputs.div_ceil(panel_rows), channels),
    };
    let factor = factor(backend, inputs);
    for start in (0..inputs).step_by(panel_rows).rev() {
        let span = start..inputs.min(start + panel_rows);
        let tile = factor.view().part(span.clone(), span.clone());
        backend.sweep_panel(&mut sweep, tile, span);
    }
    sweep
}

#[test]
fn scale_search_and_sweep() {
    // A value within rounding error of a tie may go either way, and takes the rest of its panel along.
    const VALUES_FOR_EACH_DIFFERENCE: usize = 200;
    let differ = |cpu: f32, gpu: f32| (cpu - gpu).abs() > 2e-4 * cpu.abs().max(1.0);
    for (format, channels) in FORMATS.into_iter().zip([1, 17, 70, 64, 33, 130]) {
        let results = twins(|backend| {
            let searched = search_scales(backend, format, channels);
            let sweep = sweep(backend, format, channels);
            vec![searched, sweep.weights, sweep.scales, sweep.multipliers]
        });
        for Twins { case, cpu, gpu } in results {
            let count = cpu.len();
            let pairs = cpu.into_iter().zip(gpu);
            let differing = pairs.filter(|&(cpu, gpu)| differ(cpu, gpu)).count();
            assert!(
                differing * VALUES_FOR_EACH_DIFFERENCE <= count,
                "{format}, result {case}: {differing} of {count} differ"
            );
        }
    }
}

#[test]
fn attempts_that_share_a_sweep_choose_as_those_with_a_sweep_each() {
    const CHANNELS: usize = 13;
    for format in FORMATS.into_iter().filter(|format| format.bits() == 4) {
        assert_close(1e-5, |backend| {
            let inputs = inputs_for(format);
            let weights = matrix(backend, 1, inputs, CHANNELS);
            let factor = Cholesky::identity(backend, inputs);
            let scaling = Scaling::Searched { attempts: 5 };
            let packed = block_on(factor.solve(backend, &weights, None, format, scaling)).unwrap();
            vec![backend.unpack_transposed(&packed, 0..CHANNELS)]
        });
    }
}

/// The output channels of the packed weights below.
const OUTPUTS: usize = 19;

fn packed_formats() -> impl Iterator<Item = WeightFormat> {
    FORMATS.into_iter().chain([WeightFormat::Half])
}

/// Packs random codes, in reverse order.
fn pack(backend: &dyn Backend, format: WeightFormat) -> Matrix {
    let inputs = inputs_for(format);
    let (lowest, highest) = format.code_range();
    let mut codes = noise(1, inputs * OUTPUTS);
    for code in &mut codes {
        *code = (*code * highest).round().clamp(lowest, highest);
    }
    let order = Vec::from_iter((0..inputs as u32).rev());
    backend.pack(&backend.upload(codes, OUTPUTS), &order, format.bits())
}

fn packed_weight(format: WeightFormat) -> PackedWeight {
    let inputs = inputs_for(format);
    if format == WeightFormat::Half {
        return PackedWeight::from_floats(inputs, &noise(1, inputs * OUTPUTS)).unwrap();
    }
    let words = read(&Cpu, &pack(&Cpu, format));
    let codes = bytemuck::cast_slice(&words).to_vec();
    // Each byte's low nibble is the largest multiplier, which a row must have. Its high nibble counts up.
    let (_, multiplier_words) = format.row_words(inputs);
    let multiplier_bytes = size_of::<u32>() * multiplier_words * OUTPUTS;
    let multipliers = (0..multiplier_bytes).map(|index| (index << 4) as u8 | 0xf);
    let (_, highest) = format.code_range();
    let scales = (1..=OUTPUTS).map(|row| row as f32 / highest / 99.0);
    PackedWeight::new(
        format,
        inputs,
        codes,
        multipliers.collect(),
        scales.collect(),
    )
    .unwrap()
}

#[test]
fn packing() {
    for format in packed_formats() {
        assert_same_bits(|backend| vec![pack(backend, format)]);
    }
}

#[test]
fn unpacking_and_projecting() {
    const CHANNELS: Range<usize> = 2..OUTPUTS;
    for format in packed_formats() {
        let packed = packed_weight(format);
        assert_close(2e-4, |backend| {
            let rows = backend.upload_packed(&packed, CHANNELS);
            let project = |tokens| {
                let input = matrix(backend, 3, tokens, packed.inputs());
                let mut output = backend.zeros(tokens, OUTPUTS);
                backend.project(output.part_mut(0..tokens, CHANNELS), input.view(), &rows);
                output
            };
            vec![backend.unpack(&rows), project(1), project(5)]
        });
    }
}

#[test]
fn a_product_in_integers_matches_one_in_floats() {
    let cpu: &dyn Backend = &Cpu;
    for format in packed_formats() {
        let packed = packed_weight(format);
        let inputs = packed.inputs();
        // Rows start `step` apart, so in the last case they overlap, as a convolution's do.
        for (grid, rows, step) in [
            (Affine::spanning(-1.0, 3.0, u16::MAX), 1, inputs),
            (Affine::spanning(-1.0, 3.0, u16::MAX), 2, inputs),
            (Affine::symmetric(3.0, 255), 143, 3),
        ] {
            let Some(integer) = cpu.integer_weight(&packed, grid) else {
                continue;
            };
            let mut input = matrix(cpu, 3, 1, inputs + (rows - 1) * step);
            cpu.round_to(&mut input, Encoding::Affine(grid));
            let input = input.runs(inputs, step);
            let mut expected = cpu.zeros(rows, OUTPUTS);
            let floats = cpu.upload_packed(&packed, 0..OUTPUTS);
            cpu.project(expected.view_mut(), input, &floats);
            let found = integer.project(input);
            let decibels = sqnr(&read(cpu, &expected), &read(cpu, &found));
            assert!(decibels > 75.0, "{format} in integers: {decibels}");
        }
    }
}

#[test]
fn rounding_to_fp16_equals_a_conversion() {
    const FP16_MAX: f32 = 65504.0;
    // An odd step meets every exponent with many kinds of mantissa.
    let assorted = (0..u32::MAX).step_by(4099);
    // This step is half of one of fp16's, so it meets every tie.
    let ties = (0..u32::MAX).step_by(1 << 12);
    let all = assorted.chain(ties).map(f32::from_bits);
    let values = Vec::from_iter(all.filter(|value| !value.is_nan()));
    let mut rounded = values.clone();
    Encoding::Half.round_all(&mut rounded);
    for (value, rounded) in values.into_iter().zip(rounded) {
        let converted = half::f16::from_f32(value.clamp(-FP16_MAX, FP16_MAX)).to_f32();
        assert_eq!(rounded.to_bits(), converted.to_bits(), "{value}");
    }
}
