//! Everything that touches wgpu: opening an adapter, pooling buffers, recording dispatches and reading back.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use wgpu::BufferUsages as Usage;

use super::shaders::Shader;
use crate::backend::DeviceInfo;
use crate::{Result, error};

/// Dispatches in one submission. Short submissions keep a GPU's watchdog and the desktop content.
const BATCH: usize = 64;
/// The bytes of one dispatch's parameters, which is also the alignment that a uniform binding may need.
const PARAMS_BYTES: usize = 256;
/// Idle buffers beyond this are freed.
const POOL_BYTES: u64 = 256 << 20;

/// A buffer that goes back to the pool when dropped. Commands run in order, so it is safe to reuse at once.
pub struct DeviceBuffer {
    buffer: wgpu::Buffer,
    pool: Rc<RefCell<Vec<wgpu::Buffer>>>,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.pool.borrow_mut().push(self.buffer.clone());
    }
}

pub struct Device {
    pub info: DeviceInfo,
    pub dispatches: Cell<u64>,
    pub waits: Cell<u64>,
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipelines: RefCell<HashMap<&'static str, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>>,
    /// Idle buffers, oldest first.
    pool: Rc<RefCell<Vec<wgpu::Buffer>>>,
    encoder: RefCell<Option<wgpu::CommandEncoder>>,
    /// The parameters of the dispatches recorded since the last submission.
    params: RefCell<Vec<u8>>,
    params_buffer: wgpu::Buffer,
    /// The first failure. Later ones only follow from it.
    failure: Arc<OnceLock<String>>,
}

impl Device {
    pub async fn open() -> Result<Self> {
        let unavailable = |cause: String| {
            error!(
                Device,
                "WebGPU is not available ({cause}). Choose the CPU instead."
            )
        };
        // Outside a browser, wgpu panics rather than fails.
        #[cfg(target_arch = "wasm32")]
        if !["Window", "WorkerGlobalScope"]
            .iter()
            .any(|name| js_sys::Reflect::has(&js_sys::global(), &(*name).into()) == Ok(true))
        {
            return Err(unavailable("this is not a browser".into()));
        }
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = instance
            .request_adapter(&options)
            .await
            .map_err(|cause| unavailable(cause.to_string()))?;
        // The shaders need only the default limits, but wide models gain from larger buffers where they are offered.
        let wgpu::Limits {
            max_buffer_size,
            max_storage_buffer_binding_size,
            ..
        } = adapter.limits();
        let required_limits = wgpu::Limits {
            max_buffer_size,
            max_storage_buffer_binding_size,
            ..Default::default()
        };
        let required_limits = required_limits.or_worse_values_from(&adapter.limits());
        let descriptor = wgpu::DeviceDescriptor {
            required_limits,
            ..Default::default()
        };
        let (device, queue) = adapter
            .request_device(&descriptor)
            .await
            .map_err(|cause| unavailable(cause.to_string()))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            _ = on_error.set(error.to_string())
        }));
        device.set_device_lost_callback(move |_, message| {
            _ = on_loss.set(format!("the device was lost: {message}"))
        });
        let wgpu::AdapterInfo {
            name, device_type, ..
        } = adapter.get_info();
        let name = if name.is_empty() {
            "WebGPU".into()
        } else {
            name
        };
        Ok(Self {
            info: DeviceInfo {
                backend: "gpu".into(),
                name,
                software: device_type == wgpu::DeviceType::Cpu,
            },
            dispatches: Cell::new(0),
            waits: Cell::new(0),
            params_buffer: create_buffer(
                &device,
                (BATCH * PARAMS_BYTES) as u64,
                Usage::UNIFORM | Usage::COPY_DST,
            ),
            device,
            queue,
            pipelines: RefCell::default(),
            pool: Rc::default(),
            encoder: RefCell::default(),
            params: RefCell::default(),
            failure,
        })
    }

    /// A buffer of `words` words, holding anything.
    pub fn allocate(&self, words: usize) -> DeviceBuffer {
        let size = 4 * words.max(1) as u64;
        let mut pool = self.pool.borrow_mut();
        let buffer = match pool.iter().rposition(|buffer| buffer.size() == size) {
            Some(index) => pool.remove(index),
            None => {
                let limit = self.device.limits().max_storage_buffer_binding_size;
                if size > limit {
                    _ = self.failure.set(format!(
                        "this model needs a buffer of {size} bytes, and its limit is {limit}"
                    ));
                }
                create_buffer(
                    &self.device,
                    size,
                    Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
                )
            }
        };
        DeviceBuffer {
            buffer,
            pool: self.pool.clone(),
        }
    }

    pub fn zeros(&self, words: usize) -> DeviceBuffer {
        let zeros = self.allocate(words);
        self.record(|encoder| encoder.clear_buffer(&zeros.buffer, 0, None));
        zeros
    }

    pub fn upload(&self, bytes: &[u8]) -> DeviceBuffer {
        // A queue's writes run before the next submission, which may still read this buffer's former contents.
        self.submit();
        let uploaded = self.allocate(bytes.len() / 4);
        self.queue.write_buffer(&uploaded.buffer, 0, bytes);
        uploaded
    }

    pub fn dispatch(
        &self,
        shader: Shader,
        params: &[u32],
        buffers: &[&DeviceBuffer],
        groups: [usize; 3],
    ) {
        if self.failure.get().is_some() || groups.contains(&0) {
            return;
        }
        let mut pipelines = self.pipelines.borrow_mut();
        let (pipeline, layout) = pipelines
            .entry(shader.name)
            .or_insert_with(|| self.compile(shader));
        let offset = self.params.borrow().len();
        self.params
            .borrow_mut()
            .extend(bytemuck::cast_slice::<u32, u8>(params));
        self.params.borrow_mut().resize(offset + PARAMS_BYTES, 0);
        let size = wgpu::BufferSize::new(PARAMS_BYTES as u64);
        let uniform = wgpu::BufferBinding {
            buffer: &self.params_buffer,
            offset: offset as u64,
            size,
        };
        let storage = buffers
            .iter()
            .map(|storage| storage.buffer.as_entire_binding());
        let resources = [wgpu::BindingResource::Buffer(uniform)]
            .into_iter()
            .chain(storage);
        let entries: Vec<_> = (0..)
            .zip(resources)
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
            .collect();
        let label = Some(shader.name);
        let bindings = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label,
            layout,
            entries: &entries,
        });
        self.record(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, &bindings, &[]);
            pass.dispatch_workgroups(groups[0] as u32, groups[1] as u32, groups[2] as u32);
        });
        self.dispatches.set(self.dispatches.get() + 1);
        if offset + PARAMS_BYTES == BATCH * PARAMS_BYTES {
            self.submit();
        }
    }

    /// Reads the first words of each buffer.
    pub async fn read(&self, sources: &[(&DeviceBuffer, usize)]) -> Result<Vec<Vec<f32>>> {
        let size = sources.iter().map(|(_, words)| 4 * *words as u64).sum();
        let (staging, mut start) = (
            create_buffer(&self.device, size, Usage::MAP_READ | Usage::COPY_DST),
            0,
        );
        for (source, words) in sources {
            self.record(|encoder| {
                encoder.copy_buffer_to_buffer(&source.buffer, 0, &staging, start, 4 * *words as u64)
            });
            start += 4 * *words as u64;
        }
        self.waits.update(|waits| waits + 1);
        self.submit();
        let (sender, receiver) = futures_channel::oneshot::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| {
            _ = sender.send(result)
        });
        // A browser can't block, and its event loop completes the mapping.
        let waited = cfg!(target_arch = "wasm32")
            || self
                .device
                .poll(wgpu::PollType::wait_indefinitely())
                .is_ok();
        let mapped = waited && receiver.await == Ok(Ok(()));
        let values = mapped.then(|| staging.get_mapped_range(..).ok()).flatten();
        let values = values.map(|bytes| {
            let mut rest = &bytes[..];
            let mut take = |words| {
                bytemuck::pod_collect_to_vec(rest.split_off(..4 * words).expect("it was copied"))
            };
            sources
                .iter()
                .map(|&(_, words): &(_, usize)| take(words))
                .collect()
        });
        staging.destroy();
        match (values, self.failure.get()) {
            (Some(values), None) => Ok(values),
            (_, failure) => {
                let cause =
                    failure.map_or("a result could not be read back", |failure| failure.trim());
                Err(error!(
                    Device,
                    "the GPU ({}) failed: {cause}. Try again, or choose the CPU.", self.info.name
                ))
            }
        }
    }

    fn compile(&self, shader: Shader) -> (wgpu::ComputePipeline, wgpu::BindGroupLayout) {
        let (label, source) = (
            Some(shader.name),
            wgpu::ShaderSource::Wgsl(shader.source().into()),
        );
        let pipeline = self
            .device
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module: &self
                    .device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: Some("main"),
                compilation_options: Default::default(),
                cache: None,
            });
        let layout = pipeline.get_bind_group_layout(0);
        (pipeline, layout)
    }

    fn record(&self, command: impl FnOnce(&mut wgpu::CommandEncoder)) {
        let mut encoder = self.encoder.borrow_mut();
        command(
            encoder.get_or_insert_with(|| self.device.create_command_encoder(&Default::default())),
        );
    }

    fn submit(&self) {
        let Some(encoder) = self.encoder.take() else {
            return;
        };
        self.queue
            .write_buffer(&self.params_buffer, 0, &self.params.take());
        self.queue.submit([encoder.finish()]);
        // A browser would free these only when its garbage collector happened to run.
        let mut pool = self.pool.borrow_mut();
        let mut idle: u64 = pool.iter().map(wgpu::Buffer::size).sum();
        while idle > POOL_BYTES {
            let oldest = pool.remove(0);
            idle -= oldest.size();
            oldest.destroy();
        }
    }
}

fn create_buffer(device: &wgpu::Device, size: u64, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}
