//! Dispatches matrix products, alone or in batches.

use std::sync::atomic::Ordering;

use super::params::{Batch, GemmParams, ViewParams};
use super::{Gpu, shaders};
use crate::backend::{Update, View, ViewMut};

/// The side of the square of results that one workgroup makes.
pub const GROUP_SIDE: usize = 64;

/// Software adapters and real GPUs want different matrix products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tiling {
    Registers,
    Workgroup,
}

/// How many products one dispatch makes, and how each matrix moves from one product to the next.
pub struct Batches {
    pub count: usize,
    pub output: Batch,
    pub left: Batch,
    pub right: Batch,
}

impl Batches {
    pub const SINGLE: Self = Self {
        count: 1,
        output: Batch::FIXED,
        left: Batch::FIXED,
        right: Batch::FIXED,
    };
}

impl Gpu {
    pub(super) fn gemm_batches(
        &self,
        output: ViewMut,
        update: Update,
        left: View,
        right: View,
        batches: Batches,
    ) {
        let rows = output.layout.rows;
        let cols = output.layout.cols;
        let depth = left.layout.cols;
        assert_eq!(
            (rows, depth, cols),
            (left.layout.rows, right.layout.rows, right.layout.cols)
        );
        let terms = rows as u64 * cols as u64 * (depth * batches.count) as u64;
        self.count_flops(terms, update);

        let (update, factor) = match update {
            Update::Set => (GemmParams::SET, 1.0),
            Update::Add(factor) => (GemmParams::ADD, factor),
            Update::AddUpper(factor) => (GemmParams::ADD_UPPER, factor),
        };
        let params = GemmParams {
            output: ViewParams::batched(output.layout, batches.output),
            left: ViewParams::batched(left.layout, batches.left),
            right: ViewParams::batched(right.layout, batches.right),
            update,
            factor,
        };
        let shader = match self.tiling {
            Tiling::Registers => shaders::GEMM_REGISTERS,
            Tiling::Workgroup => shaders::GEMM_WORKGROUP,
        };
        let buffers = [left.buffer, right.buffer, output.buffer];
        let groups = [
            cols.div_ceil(GROUP_SIDE),
            rows.div_ceil(GROUP_SIDE),
            batches.count,
        ];
        self.dispatch(shader.with(&params), &buffers, groups);
    }

    /// Each term is a multiplication and an addition, and a symmetric product skips half of its terms.
    fn count_flops(&self, terms: u64, update: Update) {
        let flops = match update {
            Update::Set | Update::Add(_) => 2 * terms,
            Update::AddUpper(_) => terms,
        };
        self.product_flops.fetch_add(flops, Ordering::Relaxed);
    }
}
