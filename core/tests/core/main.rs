//! One test binary, since each links wgpu.

mod artifact;
mod audio;
mod checkpoint;
mod generation;
mod kernels;
mod kv_cache;
mod layouts;
mod mimi;
mod pipeline;
mod recipes;
mod reference;
mod releases;
mod resume;
mod solver;
mod support;
mod text;
