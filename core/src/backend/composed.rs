//! Operations that are made of kernels, and so are written once for every backend.

use std::ops::Range;

use super::{Backend, Combine, KvCache, Matrix, PackedRows, Update, View, ViewMut};
use crate::Result;
use crate::quant::{CacheEncoding, KvFormat, PackedWeight, words_for};
use crate::simd::dot;

impl dyn Backend + '_ {
    /// Does independent jobs, each on a thread of its own if the backend has several. The results are in order.
    ///
    /// A job's kernels are shared out only to threads that have no job, so this wastes far less than sharing each.
    pub fn side_by_side<Job: Send, Done: Send>(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        work: impl Fn(Job) -> Done + Sync,
    ) -> Vec<Done> {
        let jobs = Vec::from_iter(jobs);
        // WebAssembly has one thread, and its download is smaller without this branch.
        #[cfg(not(target_arch = "wasm32"))]
        if self.threads() > 1 && jobs.len() > 1 {
            use rayon::prelude::*;
            let streams = jobs.len();
            let work = |job| super::cpu::share_threads(streams, || work(job));
            return jobs.into_par_iter().with_max_len(1).map(work).collect();
        }
        jobs.into_iter().map(work).collect()
    }

    /// Decodes rows of a weight, with a column for each output.
    pub fn unpack_transposed(&self, weight: &PackedWeight, rows: Range<usize>) -> Matrix {
        let by_output = self.unpack(&self.upload_packed(weight, rows));
        self.copy(by_output.view().transposed())
    }

    /// Multiplies each run of columns by a square matrix.
    pub fn mix_runs(&self, matrix: &Matrix, square: View) -> Matrix {
        let runs = matrix.view_as(square.layout.rows);
        self.product(runs, square).reshaped(matrix.cols)
    }

    /// `output = input * packed'`
    pub fn project(&self, output: ViewMut, input: View, packed: &PackedRows) {
        let weight = self.unpack(packed);
        self.gemm(output, Update::Set, input, weight.view().transposed());
    }

    /// The rows of several matrices, one under another.
    pub fn stack(&self, parts: &[View]) -> Matrix {
        let rows = parts.iter().map(|part| part.layout.rows).sum();
        let cols = parts[0].layout.cols;
        let mut stacked = self.zeros(rows, cols);
        let mut start = 0;
        for &part in parts {
            let end = start + part.layout.rows;
            self.copy_into(stacked.part_mut(start..end, 0..cols), part);
            start = end;
        }
        stacked
    }

    /// `from - other`
    pub fn difference(&self, from: &Matrix, other: &Matrix) -> Matrix {
        let mut difference = self.copy(from.view());
        self.combine(&mut difference, Combine::Add(-1.0), other);
        difference
    }

    /// Scores each pair of a found and an expected matrix. A row's error is its squared distance to the expected
    /// row, as a share of that row's squared length, and the score is the mean over rows.
    pub async fn relative_errors(&self, pairs: &[[&Matrix; 2]]) -> Result<Vec<f32>> {
        /// This keeps the error finite for an expected row of zeros.
        const EPSILON: f32 = 1e-12;
        let mut errors = Vec::new();
        for &[found, expected] in pairs {
            let difference = self.difference(found, expected);
            errors.push(self.normalize(&difference, expected, EPSILON));
        }
        let errors = self.read_each(&Vec::from_iter(&errors)).await?;
        let mean_square = |error: &Vec<f32>| dot(error, error) / error.len() as f32;
        Ok(errors.iter().map(mean_square).collect())
    }

    /// The squared distance to `expected`, as a share of its squared length.
    pub async fn pooled_error(&self, found: &Matrix, expected: &Matrix) -> Result<f32> {
        /// This keeps the error finite for an expected matrix of zeros.
        const LEAST_ENERGY: f32 = 1e-30;
        let error = self.read(&self.difference(found, expected)).await?;
        let signal = self.read(expected).await?;
        Ok(dot(&error, &error) / dot(&signal, &signal).max(LEAST_ENERGY))
    }

    pub fn upload_packed(&self, weight: &PackedWeight, rows: Range<usize>) -> PackedRows {
        PackedRows {
            format: weight.format(),
            inputs: weight.inputs(),
            codes: self.upload_words(weight.code_bytes(rows.clone()), rows.len()),
            multipliers: self.upload_words(weight.multiplier_bytes(rows.clone()), rows.len()),
            scales: self.upload(weight.scales()[rows].to_vec(), 1),
        }
    }

    fn upload_words(&self, bytes: &[u8], rows: usize) -> Matrix {
        let cols = bytes.len() / size_of::<u32>() / rows;
        if cols == 0 {
            return self.placeholder();
        }
        self.upload(bytemuck::pod_collect_to_vec(bytes), cols)
    }

    pub fn new_cache(
        &self,
        encoding: CacheEncoding,
        positions: usize,
        width: usize,
        head_size: usize,
    ) -> KvCache {
        let format = encoding.format();
        let token_scales = if format == KvFormat::Int8PerToken {
            let heads = positions * width / head_size;
            let rows = heads.div_ceil(KvCache::SCALE_ROW_HEADS);
            self.zeros(rows, KvCache::SCALE_ROW_WORDS)
        } else {
            self.placeholder()
        };
        let codes = self.zeros(positions, words_for(width, format.code_bits()));
        KvCache {
            encoding,
            head_size,
            width,
            codes,
            token_scales,
        }
    }

    /// Stands in for a matrix that a format lacks, because a shader needs a buffer for each of its bindings.
    fn placeholder(&self) -> Matrix {
        self.zeros(1, 1)
    }
}
