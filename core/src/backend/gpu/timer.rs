//! Times each dispatch by the GPU's own clock. Only the benchmark asks for this, so a browser's build lacks it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wgpu::BufferUsages as Usage;

use super::device::{SUBMISSION_DISPATCHES, create_buffer};

/// A dispatch has one timestamp for its start, and one for its end.
type Span = [u64; 2];

/// What one shader has cost the GPU.
#[derive(Clone, Copy, Default)]
pub struct KernelTime {
    pub dispatches: u64,
    pub seconds: f64,
}

/// The cost of each shader, by its name.
pub type KernelTimes = BTreeMap<&'static str, KernelTime>;

pub struct Timer {
    device: wgpu::Device,
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    tick_seconds: f64,
    /// The shader of each dispatch since the last submission.
    shaders: Vec<&'static str>,
    times: Arc<Mutex<KernelTimes>>,
}

impl Timer {
    /// There is no timer for a device that has no timestamps.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Option<Self> {
        if !device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return None;
        }
        let queries = device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * SUBMISSION_DISPATCHES as u32,
        });
        let bytes = (SUBMISSION_DISPATCHES * size_of::<Span>()) as u64;
        Some(Self {
            device: device.clone(),
            queries,
            resolved: create_buffer(device, bytes, Usage::QUERY_RESOLVE | Usage::COPY_SRC),
            tick_seconds: f64::from(queue.get_timestamp_period()) / 1e9,
            shaders: Vec::new(),
            times: Arc::default(),
        })
    }

    /// The times of the work that has been waited for.
    pub fn times(&self) -> KernelTimes {
        lock(&self.times).clone()
    }

    /// Describes a pass for one dispatch of a shader, since WebGPU times only whole passes.
    pub fn pass_for(&mut self, shader: &'static str) -> wgpu::ComputePassDescriptor<'_> {
        let start = 2 * self.shaders.len() as u32;
        self.shaders.push(shader);
        wgpu::ComputePassDescriptor {
            label: None,
            timestamp_writes: Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(start),
                end_of_pass_write_index: Some(start + 1),
            }),
        }
    }

    /// Ends a submission with commands that add its timestamps to the times, once it has run.
    pub fn collect(&mut self, encoder: &mut wgpu::CommandEncoder) {
        let shaders = std::mem::take(&mut self.shaders);
        if shaders.is_empty() {
            return;
        }
        let bytes = (shaders.len() * size_of::<Span>()) as u64;
        let staging = create_buffer(&self.device, bytes, Usage::MAP_READ | Usage::COPY_DST);
        let queries = 0..2 * shaders.len() as u32;
        encoder.resolve_query_set(&self.queries, queries, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &staging, 0, bytes);

        let mapped = staging.clone();
        let times = self.times.clone();
        let tick_seconds = self.tick_seconds;
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |_| {
            // The next read reports whatever made the mapping fail.
            let Ok(bytes) = mapped.get_mapped_range(..) else {
                return;
            };
            let spans: Vec<Span> = bytemuck::pod_collect_to_vec(&bytes);
            let mut times = lock(&times);
            for (shader, [start, end]) in shaders.into_iter().zip(spans) {
                let time = times.entry(shader).or_default();
                time.dispatches += 1;
                time.seconds += end.saturating_sub(start) as f64 * tick_seconds;
            }
        });
    }
}

fn lock(times: &Mutex<KernelTimes>) -> MutexGuard<'_, KernelTimes> {
    times.lock().unwrap_or_else(PoisonError::into_inner)
}
