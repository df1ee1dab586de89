//! The shaders' sources, each tied to the type of its parameters.
//!
//! Each file opens with its parameters and its bindings, in the order that a dispatch gives them.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::params::*;
use crate::backend::{MULTIPLIER_CANDIDATES, TILE};

/// Invocations in a workgroup, as `common.wgsl` declares them.
pub const GROUP: usize = 64;

/// A shader whose parameters are a `P`.
#[derive(Clone, Copy)]
pub struct Shader<P> {
    name: &'static str,
    files: &'static [&'static str],
    params: PhantomData<P>,
}

/// A shader with its parameters. Only [`Shader::with`] makes one, so no shader can be given another's parameters.
pub struct Call<'a> {
    name: &'static str,
    files: &'static [&'static str],
    params: &'a [u8],
}

/// The text of a file in `shaders/`. Its comments are dropped while compiling, so that no browser downloads them.
macro_rules! wgsl {
    ($file:literal) => {{
        const TEXT: &[u8] = include_bytes!(concat!("shaders/", $file, ".wgsl"));
        const LEN: usize = without_comments::<{ TEXT.len() }>(TEXT).len;
        const CODE: [u8; LEN] = without_comments(TEXT).bytes;
        const {
            match str::from_utf8(&CODE) {
                Ok(code) => code,
                Err(_) => panic!("a shader is not UTF-8"),
            }
        }
    }};
}

/// A shader's code, which fills the first `len` of `bytes`.
struct Code<const CAPACITY: usize> {
    bytes: [u8; CAPACITY],
    len: usize,
}

/// Every line break stays, so that a compiler's message counts lines as the file does.
const fn without_comments<const CAPACITY: usize>(mut text: &[u8]) -> Code<CAPACITY> {
    let mut bytes = [0; CAPACITY];
    let mut len = 0;
    let mut is_comment = false;
    while let [byte, rest @ ..] = text {
        match text {
            [b'/', b'/', ..] => is_comment = true,
            [b'\n', ..] => is_comment = false,
            _ => {}
        }
        if !is_comment {
            bytes[len] = *byte;
            len += 1;
        }
        text = rest;
    }
    Code { bytes, len }
}

macro_rules! shaders {
    ($($constant:ident: $params:ty = $($file:literal)+;)*) => {$(
        pub const $constant: Shader<$params> = Shader {
            name: stringify!($constant),
            files: &[$(wgsl!($file)),+],
            params: PhantomData,
        };
    )*};
}

shaders! {
    ACTIVATE: ActivateParams = "activate";
    ADD_ROWS: AddRowsParams = "add_rows";
    BEST_COLUMNS: BestColumnsParams = "best_columns";
    CACHE_LOAD: CacheLoadParams = "cache" "cache_load";
    CACHE_STORE: CacheStoreParams = "cache" "cache_store";
    COMBINE: CombineParams = "combine";
    FACTOR_TILE: FactorTileParams = "factor_tile";
    GATHER_ROWS: GatherRowsParams = "gather_rows";
    GEMM_REGISTERS: GemmParams = "gemm" "gemm_registers";
    GEMM_WORKGROUP: GemmParams = "gemm" "gemm_workgroup";
    HISTOGRAM: HistogramParams = "histogram";
    MIRROR_UPPER: MirrorUpperParams = "mirror_upper";
    NORMALIZE: NormalizeParams = "normalize";
    OBSERVE: ObserveParams = "observe";
    PACK: PackParams = "pack";
    ROUND_TO: RoundToParams = "round_to";
    SCALE_RUNS: ScaleRunsParams = "scale_runs";
    SEARCH_SCALES: SearchScalesParams = "search_scales";
    SOFTMAX: SoftmaxParams = "softmax";
    SOLVE_PANEL: SolvePanelParams = "solve_panel";
    SWEEP_PANEL: SweepPanelParams = "sweep_panel";
    UNPACK: UnpackParams = "unpack";
}

impl<P: Pod> Shader<P> {
    /// Erases the parameters' type, so that the code that dispatches is compiled once rather than for each shader.
    #[inline(always)]
    pub fn with(self, params: &P) -> Call<'_> {
        Call {
            name: self.name,
            files: self.files,
            params: bytemuck::bytes_of(params),
        }
    }
}

impl Call<'_> {
    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn params(&self) -> &[u8] {
        self.params
    }

    /// The shader's text, after the constants that it shares with its CPU twin and the common helpers.
    pub fn source(&self) -> String {
        format!(
            "const TILE = {TILE}u;\n\
             const MULTIPLIER_CANDIDATES = {MULTIPLIER_CANDIDATES}u;\n{}{}",
            wgsl!("common"),
            self.files.concat()
        )
    }
}
