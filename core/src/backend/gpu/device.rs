//! Records commands for the GPU, submits them in batches, and reads results back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use wgpu::BufferUsages as Usage;

use super::adapter;
use super::commands::Commands;
use super::pool::{DeviceBuffer, Pool};
use super::shaders::Call;
#[cfg(not(target_arch = "wasm32"))]
use super::timer::{KernelTimes, Timer};
use crate::backend::DeviceInfo;
use crate::{Result, error};

/// A submission has at most this many dispatches, so that it neither trips a GPU's watchdog nor stalls the desktop.
pub const SUBMISSION_DISPATCHES: usize = 64;
/// The bytes of one dispatch's parameters, which is also the alignment that a uniform binding may need.
const PARAMS_BYTES: usize = 256;
const SUBMISSION_PARAMS_BYTES: usize = SUBMISSION_DISPATCHES * PARAMS_BYTES;
const WORD_BYTES: usize = size_of::<u32>();

pub struct Device {
    pub info: DeviceInfo,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The first failure. Later ones only follow from it.
    failure: Arc<OnceLock<String>>,
    pool: Pool,
    /// Every thread records into this one stream, so a reused buffer's commands run in the order of its owners.
    recorder: Mutex<Recorder>,
    params_buffer: wgpu::Buffer,
    dispatches: AtomicU64,
    waits: AtomicU64,
}

#[derive(Default)]
struct Recorder {
    /// Each shader is compiled when it is first dispatched.
    pipelines: HashMap<&'static str, Pipeline>,
    /// The commands recorded since the last submission, if there are any.
    commands: Option<Commands>,
    /// The parameters of the dispatches among those commands.
    params: Vec<u8>,
    #[cfg(not(target_arch = "wasm32"))]
    timer: Option<Timer>,
}

struct Pipeline {
    compiled: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// The start of a buffer, to be read back.
pub struct Prefix<'a> {
    pub buffer: &'a DeviceBuffer,
    pub words: usize,
}

impl Prefix<'_> {
    fn bytes(&self) -> usize {
        self.words * WORD_BYTES
    }
}

impl Device {
    pub async fn open() -> Result<Self> {
        let connection = adapter::connect().await?;
        let params_buffer = create_buffer(
            &connection.device,
            SUBMISSION_PARAMS_BYTES as u64,
            Usage::UNIFORM | Usage::COPY_DST,
        );
        Ok(Self {
            info: connection.info,
            device: connection.device,
            queue: connection.queue,
            failure: connection.failure,
            pool: Pool::default(),
            recorder: Mutex::default(),
            params_buffer,
            dispatches: AtomicU64::new(0),
            waits: AtomicU64::new(0),
        })
    }

    pub fn dispatches(&self) -> u64 {
        self.dispatches.load(Ordering::Relaxed)
    }

    pub fn waits(&self) -> u64 {
        self.waits.load(Ordering::Relaxed)
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub fn start_timing(&self) {
        self.recorder().timer = Timer::new(&self.device, &self.queue);
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub fn kernel_times(&self) -> Option<KernelTimes> {
        self.recorder().timer.as_ref().map(Timer::times)
    }

    /// A buffer of `words` words, which may hold anything.
    pub fn allocate(&self, words: usize) -> DeviceBuffer {
        let size = words.max(1) as u64 * WORD_BYTES as u64;
        let buffer = match self.pool.take(size) {
            Some(idle) => idle,
            None => self.create_storage(size),
        };
        self.pool.lend(buffer)
    }

    fn create_storage(&self, size: u64) -> wgpu::Buffer {
        let limit = self.device.limits().max_storage_buffer_binding_size;
        if size > limit {
            let cause =
                format!("this model needs a buffer of {size} bytes, and its limit is {limit}");
            _ = self.failure.set(cause);
        }
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        create_buffer(&self.device, size, usage)
    }

    pub fn zeros(&self, words: usize) -> DeviceBuffer {
        let zeros = self.allocate(words);
        let mut recorder = self.recorder();
        let encoder = self.commands(&mut recorder.commands).encoder();
        encoder.clear_buffer(&zeros.buffer, 0, None);
        zeros
    }

    pub fn upload(&self, bytes: &[u8]) -> DeviceBuffer {
        // A queue's writes run ahead of the next submission, whose commands may still use a pooled buffer's former
        // contents. So those commands go first, and the lock keeps other threads from recording more of them.
        let mut recorder = self.recorder();
        self.submit(&mut recorder);
        let uploaded = self.allocate(bytes.len() / WORD_BYTES);
        self.queue.write_buffer(&uploaded.buffer, 0, bytes);
        uploaded
    }

    /// Records a run of a shader, with a count of workgroups in each of three dimensions.
    pub fn dispatch(&self, call: Call, buffers: &[&DeviceBuffer], groups: [usize; 3]) {
        if self.failure.get().is_some() || groups.contains(&0) {
            return;
        }
        let recorder = &mut *self.recorder();
        let pipeline = recorder
            .pipelines
            .entry(call.name())
            .or_insert_with(|| self.compile(&call));

        let params_offset = recorder.params.len();
        recorder.params.extend_from_slice(call.params());
        recorder.params.resize(params_offset + PARAMS_BYTES, 0);
        let bindings = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(call.name()),
            layout: &pipeline.layout,
            entries: &self.bindings(params_offset, buffers),
        });

        let commands = self.commands(&mut recorder.commands);
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(timer) = &mut recorder.timer {
            commands.begin_pass(&timer.pass_for(call.name()));
        }
        let [x, y, z] = groups;
        let pass = commands.pass();
        pass.set_pipeline(&pipeline.compiled);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(x as u32, y as u32, z as u32);

        self.dispatches.fetch_add(1, Ordering::Relaxed);
        if recorder.params.len() == SUBMISSION_PARAMS_BYTES {
            self.submit(recorder);
        }
    }

    /// Binding 0 is a dispatch's parameters, and its buffers follow in order.
    fn bindings<'a>(
        &'a self,
        params_offset: usize,
        buffers: &[&'a DeviceBuffer],
    ) -> Vec<wgpu::BindGroupEntry<'a>> {
        let params = wgpu::BufferBinding {
            buffer: &self.params_buffer,
            offset: params_offset as u64,
            size: wgpu::BufferSize::new(PARAMS_BYTES as u64),
        };
        let mut entries = vec![wgpu::BindGroupEntry {
            binding: 0,
            resource: wgpu::BindingResource::Buffer(params),
        }];
        for (binding, storage) in (1..).zip(buffers) {
            let resource = storage.buffer.as_entire_binding();
            entries.push(wgpu::BindGroupEntry { binding, resource });
        }
        entries
    }

    /// Waits for all the work so far, and reads `sources`.
    pub async fn read(&self, sources: &[Prefix<'_>]) -> Result<Vec<Vec<f32>>> {
        let staging = self.stage(sources);
        let values = if self.map(&staging).await {
            unstage(&staging, sources)
        } else {
            None
        };
        staging.destroy();
        let cause = match (self.failure.get(), values) {
            (None, Some(values)) => return Ok(values),
            (None, None) => "a result could not be read back",
            (Some(failure), _) => failure.trim(),
        };
        Err(error!(
            Device,
            "the GPU ({}) failed: {cause}. Try again, or choose the CPU.", self.info.name
        ))
    }

    /// Submits copies of `sources`, one after another, into a buffer that the host can map.
    fn stage(&self, sources: &[Prefix]) -> wgpu::Buffer {
        let size = sources.iter().map(|source| source.bytes() as u64).sum();
        let staging = create_buffer(&self.device, size, Usage::MAP_READ | Usage::COPY_DST);
        let mut recorder = self.recorder();
        let mut start = 0;
        for source in sources {
            let bytes = source.bytes() as u64;
            let encoder = self.commands(&mut recorder.commands).encoder();
            encoder.copy_buffer_to_buffer(&source.buffer.buffer, 0, &staging, start, bytes);
            start += bytes;
        }
        self.submit(&mut recorder);
        staging
    }

    /// Waits until the host may read `staging`, and returns whether that succeeded.
    async fn map(&self, staging: &wgpu::Buffer) -> bool {
        self.waits.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = futures_channel::oneshot::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| {
            _ = sender.send(result);
        });
        // A browser can't block, and its event loop completes the mapping.
        if cfg!(not(target_arch = "wasm32")) {
            let polled = self.device.poll(wgpu::PollType::wait_indefinitely());
            if polled.is_err() {
                return false;
            }
        }
        receiver.await == Ok(Ok(()))
    }

    fn compile(&self, call: &Call) -> Pipeline {
        let label = Some(call.name());
        let source = wgpu::ShaderSource::Wgsl(call.source().into());
        let module = self
            .device
            .create_shader_module(wgpu::ShaderModuleDescriptor { label, source });
        let descriptor = wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &module,
            entry_point: Some("main"),
            compilation_options: Default::default(),
            cache: None,
        };
        let compiled = self.device.create_compute_pipeline(&descriptor);
        let layout = compiled.get_bind_group_layout(0);
        Pipeline { compiled, layout }
    }

    fn recorder(&self) -> MutexGuard<'_, Recorder> {
        self.recorder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The commands in `slot`, which are started if there have been none since the last submission.
    fn commands<'a>(&self, slot: &'a mut Option<Commands>) -> &'a mut Commands {
        slot.get_or_insert_with(|| Commands::new(&self.device))
    }

    fn submit(&self, recorder: &mut Recorder) {
        #[cfg(not(target_arch = "wasm32"))]
        if let (Some(timer), Some(commands)) = (&mut recorder.timer, &mut recorder.commands) {
            timer.collect(commands.encoder());
        }
        let Some(commands) = recorder.commands.take() else {
            return;
        };
        self.queue
            .write_buffer(&self.params_buffer, 0, &recorder.params);
        recorder.params.clear();
        self.queue.submit([commands.finish()]);
        self.pool.trim();
    }
}

/// Splits a mapped staging buffer into the values of each source.
fn unstage(staging: &wgpu::Buffer, sources: &[Prefix]) -> Option<Vec<Vec<f32>>> {
    let bytes = staging.get_mapped_range(..).ok()?;
    let mut values = Vec::new();
    let mut start = 0;
    for source in sources {
        let end = start + source.bytes();
        values.push(bytemuck::pod_collect_to_vec(&bytes[start..end]));
        start = end;
    }
    Some(values)
}

pub fn create_buffer(device: &wgpu::Device, size: u64, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}
