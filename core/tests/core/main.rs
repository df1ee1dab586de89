//! One test binary, since each links wgpu.

mod artifact;
mod audio;
mod checkpoint;
mod corpus;
mod generation;
mod hub;
mod kernels;
mod kv_cache;
mod layouts;
mod mimi;
mod pipeline;
mod recipes;
mod reference;
mod releases;
mod report;
mod resume;
mod solver;
mod spellings;
mod support;
mod text;
