//! Finds a GPU and connects to it.

use std::sync::{Arc, OnceLock};

use crate::backend::DeviceInfo;
use crate::{Error, Result, error};

pub struct Connection {
    pub info: DeviceInfo,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The device's first failure. Later ones only follow from it.
    pub failure: Arc<OnceLock<String>>,
}

pub async fn connect() -> Result<Connection> {
    // Outside a browser, wgpu panics rather than fails.
    #[cfg(target_arch = "wasm32")]
    if !is_browser() {
        return Err(unavailable("this is not a browser"));
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = instance
        .request_adapter(&options)
        .await
        .map_err(|cause| unavailable(&cause.to_string()))?;
    let descriptor = wgpu::DeviceDescriptor {
        // Timestamps cost nothing until the benchmark asks for them.
        #[cfg(not(target_arch = "wasm32"))]
        required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
        required_limits: limits_to_ask_for(&adapter.limits()),
        ..Default::default()
    };
    let (device, queue) = adapter
        .request_device(&descriptor)
        .await
        .map_err(|cause| unavailable(&cause.to_string()))?;
    Ok(Connection {
        info: describe(adapter.get_info()),
        failure: watch_for_failure(&device),
        device,
        queue,
    })
}

#[cfg(target_arch = "wasm32")]
fn is_browser() -> bool {
    let is_defined = |name: &str| js_sys::Reflect::has(&js_sys::global(), &name.into()) == Ok(true);
    is_defined("Window") || is_defined("WorkerGlobalScope")
}

fn unavailable(cause: &str) -> Error {
    error!(
        Device,
        "WebGPU is not available ({cause}). Choose the CPU instead."
    )
}

/// The shaders need only the default limits, but wide models gain from larger buffers where they are offered.
fn limits_to_ask_for(offered: &wgpu::Limits) -> wgpu::Limits {
    let wanted = wgpu::Limits {
        max_buffer_size: offered.max_buffer_size,
        max_storage_buffer_binding_size: offered.max_storage_buffer_binding_size,
        ..Default::default()
    };
    wanted.or_worse_values_from(offered)
}

fn describe(adapter: wgpu::AdapterInfo) -> DeviceInfo {
    let name = if adapter.name.is_empty() {
        "WebGPU".into()
    } else {
        adapter.name
    };
    DeviceInfo {
        backend: "gpu".into(),
        name,
        software: adapter.device_type == wgpu::DeviceType::Cpu,
    }
}

fn watch_for_failure(device: &wgpu::Device) -> Arc<OnceLock<String>> {
    let failure = Arc::new(OnceLock::new());
    let on_error = failure.clone();
    device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
        _ = on_error.set(error.to_string());
    }));
    let on_loss = failure.clone();
    device.set_device_lost_callback(move |_, message| {
        _ = on_loss.set(format!("the device was lost: {message}"));
    });
    failure
}
