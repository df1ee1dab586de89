//! Loads ONNX Runtime with the QNN provider, and compiles graphs for the HTP.

use std::path::PathBuf;
use std::sync::OnceLock;

use hexquant_core::{Error, Result, error};
use ort::environment::Environment;
use ort::logging::LogLevel;
use ort::session::Session;

use crate::{GraphAudit, Platform, Soc};

const PROVIDER: &str = "QNNExecutionProvider";

pub struct Runtime {
    environment: Environment,
    backend: PathBuf,
}

/// The provider's options. Each one that is left out gives worse answers and no error.
///
/// `htp_arch` and `vtcm_mb` are never set: QNN derives both from the SoC, and accepts wrong ones silently.
pub fn provider_options(soc: Soc) -> Vec<(&'static str, String)> {
    vec![
        // Without it, 4-bit weights lose 12 dB.
        ("soc_model", soc.model.to_string()),
        // Without it, LPBQ takes the fp16 path.
        ("enable_block_quant_weight_optimization", "1".into()),
        // Otherwise the conversions at the graph's edge are left to the CPU.
        ("offload_graph_io_quantization", "0".into()),
    ]
}

pub(crate) fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Device, "QNN failed: {cause}")
}

impl Runtime {
    /// ONNX Runtime allows one environment in a process.
    pub fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        RUNTIME.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let libraries = Platform::host()?.libraries()?;
        let libraries =
            libraries.ok_or_else(|| error!(Device, "the QNN runtime is not installed. Run `hexquant setup`."))?;
        let builder = ort::init_from(&libraries.runtime).map_err(failed)?;
        let environment = builder.with_telemetry(false).build().map_err(failed)?;
        environment.set_log_level(LogLevel::Error);
        environment.register_ep_library(PROVIDER, &libraries.provider).map_err(failed)?;
        Ok(Self { environment, backend: libraries.backend })
    }

    /// Compiles an ONNX model wholly for the HTP, and says what QNN made of its weights.
    pub fn compile(&self, model: &[u8], options: &[(&str, String)]) -> Result<(Session, GraphAudit)> {
        let dumps = tempfile::tempdir().map_err(|cause| error!(Io, "no temporary folder could be made: {cause}"))?;
        let own = [
            ("backend_path", self.backend.display().to_string()),
            ("dump_json_qnn_graph", "1".into()),
            ("json_qnn_graph_dir", dumps.path().display().to_string()),
        ];
        let options: Vec<_> =
            options.iter().chain(&own).map(|(key, value)| (format!("{PROVIDER}.{key}"), value.clone())).collect();
        // By name, because the emulator calls itself a CPU. Where there is a real NPU, that comes first.
        let devices = self.environment.devices().filter(|device| device.ep().is_ok_and(|name| name == PROVIDER));
        let device = devices.min_by_key(|device| device.hardware_device().ty() != ort::memory::DeviceType::NPU);
        let device = device.ok_or_else(|| error!(Device, "QNN finds no HTP on this machine. Use --device cpu."))?;
        let builder = Session::builder(&self.environment).map_err(failed)?;
        let builder = builder.with_log_level(LogLevel::Error).map_err(failed)?.with_intra_threads(1).map_err(failed)?;
        let builder = builder.with_disable_cpu_fallback().map_err(failed)?;
        let session = builder
            .with_devices([device], Some(&options))
            .map_err(failed)?
            .commit_from_memory(model)
            .map_err(failed)?;
        Ok((session, GraphAudit::read(dumps.path())?))
    }
}
