//! Every GPU kernel against its CPU twin, at sizes below, on and past the edges of tiles.

use hexquant_core::backend::gpu::Tiling;
use hexquant_core::backend::{
    Accuracy, Attention, Backend, Combine, HISTOGRAM_BINS, Matrix, Sweep, TILE, Update,
};
use hexquant_core::graph::{Basis, Function};
use hexquant_core::interpreter::rotation::{basis_matrix, sylvester_size};
use hexquant_core::quant::{
    Affine, BlockSize, CacheEncoding, Encoding, KvFormat, PackedWeight, WeightBits, WeightFormat,
};
use pollster::block_on;

use crate::support::*;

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

/// What `kernel` returns on the CPU, and on the GPU.
fn twins(
    kernel: impl Fn(&dyn Backend) -> Vec<Matrix>,
) -> impl Iterator<Item = (usize, Vec<f32>, Vec<f32>)> {
    let [cpu, gpu] = [cpu(), gpu(Tiling::Registers)].map(|backend| {
        let results: Vec<_> = kernel(&*backend)
            .iter()
            .map(|result| block_on(backend.read(result)).unwrap())
            .collect();
        assert_eq!(backend.dispatches() > 0, backend.info().backend == "gpu");
        results
    });
    cpu.into_iter()
        .zip(gpu)
        .enumerate()
        .map(|(case, (cpu, gpu))| (case, cpu, gpu))
}

#[track_caller]
fn assert_close(tolerance: f32, kernel: impl Fn(&dyn Backend) -> Vec<Matrix>) {
    for (case, cpu, gpu) in twins(kernel) {
        let difference = largest_difference(&cpu, &gpu);
        assert!(
            difference <= tolerance,
            "case {case} differs by {difference}"
        );
    }
}

#[track_caller]
fn assert_same_bits(kernel: impl Fn(&dyn Backend) -> Vec<Matrix>) {
    for (case, cpu, gpu) in twins(kernel) {
        assert_eq!(
            bytemuck::cast_slice::<_, u32>(&cpu),
            bytemuck::cast_slice::<_, u32>(&gpu),
            "case {case}"
        );
    }
}

fn each_shape(
    kernel: impl Fn(&dyn Backend, Matrix) -> Matrix,
) -> impl Fn(&dyn Backend) -> Vec<Matrix> {
    move |backend| {
        SHAPES
            .map(|(rows, cols)| kernel(backend, matrix(backend, 1, rows, cols)))
            .into()
    }
}

#[test]
fn every_gemm_matches_a_naive_product() {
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
    let floats = [cpu(), gpu(Tiling::Registers), gpu(Tiling::Workgroup)]
        .map(|backend| (backend, Accuracy::Float));
    for (backend, accuracy) in floats.into_iter().chain([(cpu(), Accuracy::Rough)]) {
        for ((rows, depth, cols), variant) in sizes
            .into_iter()
            .flat_map(|size| (0..12).map(move |variant| (size, variant)))
        {
            let (flip_left, flip_right) = (variant & 1 != 0, variant & 2 != 0);
            let update = [Update::Set, Update::Add(-0.5), Update::AddUpper(2.0)][variant / 4];
            // Each operand is a window of a larger matrix, so offsets and strides are tested too.
            let side = rows.max(depth).max(cols) + 3;
            let [a, b, c] = [1, 2, 3].map(|seed| noise(seed, side * side));
            let [left, right, mut output] =
                [&a, &b, &c].map(|values| backend.upload(values.clone(), side));
            let left = if flip_left {
                left.view().transposed()
            } else {
                left.view()
            }
            .part(1..1 + rows, 2..2 + depth);
            let right = if flip_right {
                right.view().transposed()
            } else {
                right.view()
            }
            .part(3..3 + depth, 0..cols);
            backend.gemm_to(
                accuracy,
                output.part_mut(2..2 + rows, 1..1 + cols),
                update,
                left,
                right,
            );
            for (index, found) in block_on(backend.read(&output))
                .unwrap()
                .into_iter()
                .enumerate()
            {
                let (row, col) = (
                    (index / side).wrapping_sub(2),
                    (index % side).wrapping_sub(1),
                );
                let product = || {
                    (0..depth)
                        .map(|k| a[left.layout.index(row, k)] * b[right.layout.index(k, col)])
                        .sum::<f32>()
                };
                let expected = match update {
                    _ if row >= rows || col >= cols => c[index],
                    Update::Set => product(),
                    Update::AddUpper(_) if col < row => continue,
                    Update::Add(factor) | Update::AddUpper(factor) => c[index] + factor * product(),
                };
                // Steps of `sqrt(depth) / 32,000`, doubled by the update, leave a standard error of `2.6e-5 * depth`.
                let tolerance = if accuracy == Accuracy::Rough {
                    2e-4 * depth as f32
                } else {
                    2e-3
                };
                assert!(
                    (found - expected).abs() < tolerance,
                    "{rows}x{depth}x{cols}, variant {variant}, at {row}, {col}"
                );
            }
        }
    }
}

#[test]
fn a_rough_product_keeps_its_digits_at_any_scale_and_passes_on_what_is_not_finite() {
    let (cpu, rows, depth) = (cpu(), 40, 1537);
    let mut values = noise(1, rows * depth);
    for (row, scale) in values.chunks_mut(depth).zip([0.0, 1e-9, 1e9, f32::NAN]) {
        row.iter_mut().for_each(|value| *value *= scale);
    }
    // One outlier, and a row whose own product is the largest that there can be.
    values[4 * depth] = 1e4;
    values[5 * depth..6 * depth].fill(-3.0);
    let (left, mut found) = (cpu.upload(values, depth), cpu.zeros(rows, rows));
    cpu.gemm_to(
        Accuracy::Rough,
        found.view_mut(),
        Update::Set,
        left.view(),
        left.view().transposed(),
    );
    let expected = cpu.product(left.view(), left.view().transposed());
    let [found, expected] = [found, expected].map(|matrix| block_on(cpu.read(&matrix)).unwrap());
    let length = |row: usize| expected[row * rows + row].sqrt();
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let tolerance = 2e-3 * length(index / rows) * length(index % rows);
        assert!(
            (found - expected).abs() <= tolerance || found.is_nan() && expected.is_nan(),
            "{index}: {found}"
        );
    }
}

#[test]
fn a_hadamard_by_its_factors_is_the_dense_one() {
    assert_close(1e-5, |backend| {
        let mix = |size| {
            let dense = backend.upload(basis_matrix(Basis::Hadamard { size }, 0).0, size);
            backend.hadamard(
                matrix(backend, 1, 51, 3 * size),
                &dense,
                sylvester_size(size),
            )
        };
        [2, 4, 12, 24, 48, 64, 112, 144, 192, 240, 256]
            .map(mix)
            .into()
    });
}

#[test]
fn copies_and_gathers() {
    assert_same_bits(each_shape(|backend, x| backend.copy(x.view().transposed())));
    assert_same_bits(each_shape(|backend, x| {
        backend.copy(x.view().part(x.rows / 2..x.rows, x.cols / 3..x.cols))
    }));
    assert_same_bits(each_shape(|backend, x| {
        backend.gather_rows(x.view(), &[x.rows as u32 - 1, 0, x.rows as u32 / 2, 0])
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut square = matrix(backend, 2, x.rows, x.rows);
        backend.mirror_upper(&mut square);
        square
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut target = matrix(backend, 2, x.cols + 3, x.rows + 2);
        backend.copy_into(
            target.part_mut(3..x.cols + 3, 1..x.rows + 1),
            x.view().transposed(),
        );
        target
    }));
}

#[test]
fn a_dispatch_too_long_for_one_dimension_reaches_every_element() {
    assert_same_bits(|backend| {
        vec![backend.copy(matrix(backend, 1, 2051, 2053).view().transposed())]
    });
}

#[test]
fn element_wise_kernels() {
    for how in [Combine::Add(1.0), Combine::Add(-0.5), Combine::Multiply] {
        assert_close(
            1e-6,
            each_shape(|backend, mut x| {
                let other = matrix(backend, 2, x.rows, x.cols);
                backend.combine(&mut x, how, &other);
                let row = matrix(backend, 3, 1, x.cols);
                backend.combine(&mut x, how, &row);
                x
            }),
        );
    }
    assert_close(1e-6, |backend| {
        let activate = |function| {
            let mut x = backend.upload(
                [
                    noise(1, 100),
                    vec![-1e30, -100.0, -20.0, 0.0, 20.0, 100.0, 1e30],
                ]
                .concat(),
                1,
            );
            backend.activate(&mut x, function);
            x
        };
        [Function::Sigmoid, Function::Elu, Function::Gelu]
            .map(activate)
            .into()
    });
    assert_same_bits(each_shape(|backend, scores| {
        let (mut codes, mut sums) = (
            backend.zeros(scores.rows, 3),
            matrix(backend, 2, scores.rows, 5),
        );
        backend.best_columns(&scores, &mut codes, 1);
        backend.add_rows(
            &mut sums,
            -1.0,
            &matrix(backend, 3, scores.cols, 5),
            &codes,
            1,
        );
        sums
    }));
    assert_close(
        1e-5,
        each_shape(|backend, x| backend.normalize(&x, &matrix(backend, 2, x.rows, 77), 1e-5)),
    );
    assert_close(1e-6, |backend| {
        let rotary = |(rows, heads, size, swap)| {
            backend.scale_runs(
                &matrix(backend, 1, rows, heads * size),
                matrix(backend, 2, rows, size).view(),
                swap,
            )
        };
        [(1, 1, 4, true), (67, 3, 12, true), (67, 3, 12, false)]
            .map(rotary)
            .into()
    });
}

#[test]
fn rounding_and_observing() {
    let grids = [
        Affine::spanning(-1.0, 2.0, 255),
        Affine::symmetric(2.5, u16::MAX),
        Affine::unit(u16::MAX),
    ];
    for encoding in grids
        .map(Encoding::Affine)
        .into_iter()
        .chain([Encoding::Half])
    {
        assert_close(0.0, |backend| {
            let mut x = backend.upload(
                [noise(1, 999), vec![0.0, 1e-9, 3e-6, -7e-5, 65519.0, -1e9]].concat(),
                5,
            );
            backend.round_to(&mut x, encoding);
            vec![x]
        });
    }
    assert_same_bits(each_shape(|backend, x| {
        let mut extremes = backend.upload(vec![0.0, 0.0, 0.5, 0.5], 2);
        backend.observe(&x, &mut extremes, 1);
        backend.observe(
            &backend.upload(vec![1.0, f32::INFINITY, -2.0], 3),
            &mut extremes,
            0,
        );
        extremes
    }));
    assert_same_bits(each_shape(|backend, x| {
        let mut counts = backend.zeros(2, HISTOGRAM_BINS);
        backend.histogram(&x, &mut counts, 1);
        counts
    }));
}

#[test]
fn attention() {
    let rounded = (
        Encoding::Affine(Affine::spanning(-60.0, 40.0, u16::MAX)),
        Encoding::Affine(Affine::unit(u16::MAX)),
    );
    for (encodings, window, tolerance) in [
        (None, usize::MAX, 5e-5),
        (None, 20, 5e-5),
        (Some(rounded), 150, 3e-3),
    ] {
        assert_close(tolerance, |backend| {
            let cases = [
                (1, 0, 1, 1, 4),
                (1, 70, 6, 2, 16),
                (33, 5, 3, 3, 12),
                (130, 0, 9, 3, 64),
                (129, 200, 4, 1, 8),
            ];
            let case = |(tokens, past, heads, key_heads, head_size)| {
                let [keys, values] =
                    &[2, 3].map(|seed| matrix(backend, seed, past + tokens, key_heads * head_size));
                let (queries, mut extremes) = (
                    &matrix(backend, 1, tokens, heads * head_size),
                    backend.zeros(2, 2),
                );
                [
                    backend.attention(
                        Attention {
                            queries,
                            keys,
                            values,
                            head_size,
                            window,
                            encodings,
                        },
                        Some((&mut extremes, 1)),
                    ),
                    extremes,
                ]
            };
            cases.into_iter().flat_map(case).collect()
        });
    }
}

#[test]
fn caches() {
    for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
        let encoding = CacheEncoding::new(
            format,
            Affine::symmetric(2.0, format.precision().max_code().unwrap()),
        )
        .unwrap();
        assert_close(0.0, |backend| {
            let case = |(heads, head_size)| {
                let mut cache = backend.new_cache(encoding, 80, heads * head_size, head_size);
                backend.cache_store(&mut cache, 0, &matrix(backend, 1, 70, heads * head_size));
                backend.cache_store(&mut cache, 66, &matrix(backend, 2, 1, heads * head_size));
                backend.cache_load(&cache, 67)
            };
            [(1, 4), (3, 12), (5, 64)].map(case).into()
        });
    }
}

/// A well-conditioned matrix whose upper half serves as a Cholesky factor.
fn factor(backend: &dyn Backend, size: usize) -> Matrix {
    let element = |(index, value): (usize, f32)| {
        if index % (size + 1) == 0 {
            4.0 + value
        } else {
            value / 8.0
        }
    };
    backend.upload(
        noise(9, size * size)
            .into_iter()
            .enumerate()
            .map(element)
            .collect(),
        size,
    )
}

#[test]
fn cholesky_kernels() {
    assert_close(1e-5, |backend| {
        let case = |size| {
            let (mut square, mut panel) =
                (factor(backend, size + 5), matrix(backend, 1, size + 2, 100));
            backend.factor_tile(&mut square, 3..3 + size, 0.1);
            backend.solve_panel(panel.part_mut(1..1 + size, 7..98), &factor(backend, size));
            [square, panel]
        };
        [1, 7, TILE].into_iter().flat_map(case).collect()
    });
}

#[test]
fn scale_search_and_sweep() {
    for (format, channels) in FORMATS.into_iter().zip([1, 17, 70, 64, 33, 130]) {
        let (inputs, step) = format.block().map_or((77, TILE), |block| (192, block));
        let pivots =
            |backend: &dyn Backend| backend.copy(factor(backend, inputs).view().diagonal());
        let results = twins(|backend| {
            let (weights, factor) = (
                matrix(backend, 1, inputs, channels),
                factor(backend, inputs),
            );
            let searched = backend.search_scales(&weights, &pivots(backend), format);
            // Both sweeps start from the CPU's scales, so that a near tie in the search can't part them.
            let scales = cpu().search_scales(
                &matrix(&*cpu(), 1, inputs, channels),
                &pivots(&*cpu()),
                format,
            );
            let scales = backend.upload(block_on(cpu().read(&scales)).unwrap(), channels);
            let (carry, multipliers) = (
                matrix(backend, 2, inputs, channels),
                backend.zeros(inputs.div_ceil(step), channels),
            );
            let mut sweep = Sweep {
                format,
                weights,
                carry,
                scales,
                multipliers,
            };
            for start in (0..inputs).step_by(step).rev() {
                let span = start..inputs.min(start + step);
                backend.sweep_panel(
                    &mut sweep,
                    factor.view().part(span.clone(), span.clone()),
                    span,
                );
            }
            vec![searched, sweep.weights, sweep.scales, sweep.multipliers]
        });
        for (case, cpu, gpu) in results {
            // A value within rounding error of a tie may go either way, and takes the rest of its panel along.
            let differing = cpu
                .iter()
                .zip(&gpu)
                .filter(|(a, b)| (*a - *b).abs() > 2e-4 * a.abs().max(1.0))
                .count();
            assert!(
                differing * 200 <= cpu.len(),
                "{format}, result {case}: {differing} of {} differ",
                cpu.len()
            );
        }
    }
}

#[test]
fn packing_and_unpacking() {
    for format in FORMATS.into_iter().chain([WeightFormat::Half]) {
        let (inputs, outputs) = (if format.block().is_some() { 192 } else { 77 }, 19);
        let (lowest, highest) = format.code_range();
        let codes: Vec<f32> = noise(1, inputs * outputs)
            .iter()
            .map(|value| (value * highest).round().clamp(lowest, highest))
            .collect();
        let order: Vec<u32> = (0..inputs as u32).rev().collect();
        let pack = |backend: &dyn Backend| {
            backend.pack(
                &backend.upload(codes.clone(), outputs),
                &order,
                format.bits(),
            )
        };
        assert_same_bits(|backend| vec![pack(backend)]);

        let words = bytemuck::cast_slice(&block_on(cpu().read(&pack(&*cpu()))).unwrap()).to_vec();
        let multipliers = (0..4 * outputs * format.row_words(inputs).1)
            .map(|index| (index * 16) as u8 | 15)
            .collect();
        let packed = match format {
            WeightFormat::Half => PackedWeight::from_floats(inputs, &noise(1, inputs * outputs)),
            _ => PackedWeight::new(
                format,
                inputs,
                words,
                multipliers,
                (1..=outputs)
                    .map(|row| row as f32 / highest / 99.0)
                    .collect(),
            ),
        };
        let packed = packed.unwrap();
        for (grid, rows, step) in [
            (Affine::spanning(-1.0, 3.0, u16::MAX), 1, inputs),
            (Affine::symmetric(3.0, 255), 143, 3),
        ] {
            let Some(integer) = cpu().integer_weight(&packed, grid) else {
                continue;
            };
            let (cpu, mut input) = (cpu(), matrix(&*cpu(), 3, 1, inputs + (rows - 1) * step));
            cpu.round_to(&mut input, Encoding::Affine(grid));
            let mut expected = cpu.zeros(rows, outputs);
            cpu.project(
                expected.view_mut(),
                input.runs(inputs, step),
                &cpu.upload_packed(&packed, 0..outputs),
            );
            let [expected, found] = [expected, integer.project(input.runs(inputs, step))]
                .map(|all| block_on(cpu.read(&all)).unwrap());
            assert!(
                sqnr(&expected, &found) > 75.0,
                "{format} in integers: {}",
                sqnr(&expected, &found)
            );
        }
        assert_close(2e-4, |backend| {
            let rows = backend.upload_packed(&packed, 2..outputs);
            let project = |tokens| {
                let mut output = backend.zeros(tokens, outputs);
                backend.project(
                    output.part_mut(0..tokens, 2..outputs),
                    matrix(backend, 3, tokens, inputs).view(),
                    &rows,
                );
                output
            };
            vec![backend.unpack(&rows), project(1), project(5)]
        });
    }
}

#[test]
fn rounding_to_fp16_equals_a_conversion() {
    // The step is odd, so it meets every exponent with many kinds of mantissa. The second run is all ties.
    let all = (0..u32::MAX)
        .step_by(4099)
        .chain((0..u32::MAX).step_by(1 << 12))
        .map(f32::from_bits);
    let values = Vec::from_iter(all.filter(|value| !value.is_nan()));
    let mut rounded = values.clone();
    Encoding::Half.round_all(&mut rounded);
    for (value, rounded) in values.into_iter().zip(rounded) {
        assert_eq!(
            rounded.to_bits(),
            half::f16::from_f32(value.clamp(-65504.0, 65504.0))
                .to_f32()
                .to_bits(),
            "{value}"
        );
    }
}
