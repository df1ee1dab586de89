//! One test binary, since each links wgpu.

mod architecture;
mod artifact;
mod audio;
mod checkpoint;
mod corpus;
mod disk;
mod generation;
mod hub;
mod kernels;
mod kv_cache;
mod layouts;
mod method;
mod mimi;
mod network;
mod pipeline;
mod real_models;
mod recipes;
mod reference;
mod releases;
mod report;
mod resume;
mod solver;
mod spellings;
mod support;
mod text;
mod threads;
