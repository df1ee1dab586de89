//! Loads ONNX Runtime with the QNN provider, compiles graphs for the HTP, and opens compiled ones.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hexquant_core::{Error, Result, ensure, error};
use ort::AsPointer;
use ort::environment::Environment;
use ort::logging::LogLevel;
use ort::session::Session;
use ort::session::builder::SessionBuilder;

use crate::doctor::{self, Surroundings};
use crate::output::Scratch;
use crate::{GraphAudit, Libraries, Platform, Soc, files, skel_path};

const PROVIDER: &str = "QNNExecutionProvider";

pub struct Runtime {
    environment: Environment,
    pub libraries: Libraries,
    /// QNN's release.
    pub version: String,
    /// QNN gives its reasons only in its log.
    errors: Arc<Mutex<Vec<String>>>,
    /// Something that makes a model slower, and that the user has not been told yet.
    notice: Mutex<Option<String>>,
    /// Weight sharing, and the emulator, keep state for the whole process.
    turn: Mutex<()>,
}

/// A graph's place among those that share their weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    None,
    More,
    Last,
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
    /// ONNX Runtime allows one environment in a process, so every call must name the same libraries.
    pub fn get(folder: Option<&Path>) -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        let libraries = Libraries::locate(Platform::host()?, folder)?;
        libraries.require()?;
        let runtime = RUNTIME
            .get_or_init(|| Self::load(libraries.clone()))
            .as_ref()
            .map_err(Error::clone)?;
        let loaded = runtime.libraries.folder.display();
        ensure!(
            runtime.libraries == libraries,
            Device,
            "QNN is loaded already, from {loaded}. A process can have only one."
        );
        Ok(runtime)
    }

    fn load(libraries: Libraries) -> Result<Self> {
        let version = libraries.version()?;
        _ = doctor::LOADED_EARLY.set(skel_path::in_force().is_none() && doctor::qnn_is_loaded());
        #[cfg(windows)]
        #[expect(
            unsafe_code,
            reason = "on Windows, any thread may change the environment"
        )]
        unsafe {
            crate::set_skel_path(&libraries);
        }
        let errors: Arc<Mutex<Vec<String>>> = Arc::default();
        let log = errors.clone();
        let logger = move |level, _: &str, _: &str, _: &str, message: &str| {
            let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
            if level >= LogLevel::Error && log.len() < 6 {
                log.push(message.into());
            }
        };
        // A system library that is missing shows here first.
        let unloadable = |cause: String| {
            failed(doctor::explain(
                &cause,
                &Surroundings::here(libraries.clone(), None),
            ))
        };
        let builder =
            ort::init_from(libraries.runtime()).map_err(|cause| unloadable(cause.to_string()))?;
        let environment = builder
            .with_telemetry(false)
            .with_logger(Arc::new(logger))
            .build()
            .map_err(failed)?;
        environment.set_log_level(LogLevel::Error);
        let registered =
            environment.register_ep_library(PROVIDER, libraries.qnn("onnxruntime_providers_qnn"));
        registered.map_err(|cause| unloadable(cause.to_string()))?;
        Ok(Self {
            environment,
            libraries,
            version,
            errors,
            notice: Mutex::default(),
            turn: Mutex::new(()),
        })
    }

    pub(crate) fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn notify(&self, notice: String) {
        *self.notice.lock().unwrap_or_else(PoisonError::into_inner) = Some(notice);
    }

    pub(crate) fn take_notice(&self) -> Option<String> {
        self.notice
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }

    /// One of QNN's failures, with its log and what the doctor makes of it.
    pub(crate) fn explained(&self, cause: impl std::fmt::Display, soc: Option<Soc>) -> Error {
        let log = std::mem::take(&mut *self.errors.lock().unwrap_or_else(PoisonError::into_inner));
        let message = [vec![cause.to_string()], log].concat().join("\n");
        failed(doctor::explain(
            &message,
            &Surroundings::here(self.libraries.clone(), soc),
        ))
    }

    /// Compiles an ONNX model wholly for the HTP, and says what QNN made of its weights.
    pub fn audit(&self, model: &[u8], options: &[(&str, String)]) -> Result<GraphAudit> {
        let folder = Scratch::new()?;
        self.compile(
            model,
            options,
            &folder.path().join("graph.onnx"),
            Sharing::None,
        )
    }

    /// The same, leaving a context binary beside `output`, a small model that names it.
    pub(crate) fn compile(
        &self,
        model: &[u8],
        options: &[(&str, String)],
        output: &Path,
        sharing: Sharing,
    ) -> Result<GraphAudit> {
        // Beside the output, since an Android app has no temporary folder.
        let scratch = Scratch::inside(&output.with_file_name(""))?;
        // A graph is named after its file. From memory, those that share a context would get one name.
        let (source, dumps) = (
            scratch.path().join("source.onnx"),
            scratch.path().join("dumps"),
        );
        files::make_folder(&dumps)?;
        files::write(&source, model)?;
        let own = [
            ("dump_json_qnn_graph", "1".into()),
            ("json_qnn_graph_dir", dumps.display().to_string()),
        ];
        let output = output.display().to_string();
        let entries = [
            ("ep.context_enable", "1"),
            ("ep.context_embed_mode", "0"),
            ("ep.context_file_path", &output),
        ];
        let mut builder = self.builder(&[options, &own].concat(), &entries, sharing)?;
        builder
            .commit_from_file(source)
            .map_err(|cause| self.explained(cause, None))?;
        GraphAudit::read(&dumps)
    }

    pub(crate) fn open(&self, compiled: &Path, soc: Soc, sharing: Sharing) -> Result<Session> {
        let mut options = provider_options(soc);
        if self.libraries.platform.is_device() {
            options.extend(
                [
                    ("htp_performance_mode", "burst"),
                    ("enable_htp_shared_memory_allocator", "1"),
                ]
                .map(|(key, value)| (key, value.into())),
            );
        }
        self.builder(&options, &[], sharing)?
            .commit_from_file(compiled)
            .map_err(|cause| self.explained(cause, Some(soc)))
    }

    fn builder(
        &self,
        options: &[(&str, String)],
        entries: &[(&str, &str)],
        sharing: Sharing,
    ) -> Result<SessionBuilder> {
        self.errors
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clear();
        let backend = [(
            "backend_path",
            self.libraries.qnn("QnnHtp").display().to_string(),
        )];
        let options: Vec<_> = options
            .iter()
            .chain(&backend)
            .map(|(key, value)| (format!("{PROVIDER}.{key}"), value.clone()))
            .collect();
        // By name, because the emulator calls itself a CPU. Where there is a real NPU, that comes first.
        let devices = self
            .environment
            .devices()
            .filter(|device| device.ep().is_ok_and(|name| name == PROVIDER));
        let device = devices
            .min_by_key(|device| device.hardware_device().ty() != ort::memory::DeviceType::NPU);
        let device = device.ok_or_else(|| {
            self.explained("it finds no HTP on this machine. Use --device cpu.", None)
        })?;
        let mut builder = Session::builder(&self.environment).map_err(failed)?;
        let shared = [
            ("ep.share_ep_contexts", "1"),
            ("ep.stop_share_ep_contexts", "1"),
        ];
        for (key, value) in entries.iter().chain(&shared[..sharing as usize]) {
            builder = builder.with_config_entry(key, value).map_err(failed)?;
        }
        let builder = builder
            .with_log_level(LogLevel::Error)
            .map_err(failed)?
            .with_intra_threads(1)
            .map_err(failed)?;
        builder
            .with_disable_cpu_fallback()
            .map_err(failed)?
            .with_devices([device], Some(&options))
            .map_err(failed)
    }
}

/// Votes for the NPU's highest clocks, or for low ones. A vote holds until the next.
pub(crate) fn vote_for_power(session: &mut Session, burst: bool) -> Result<()> {
    let key = c"ep.dynamic.qnn_htp_performance_mode".as_ptr();
    let value = if burst { c"burst" } else { c"power_saver" }.as_ptr();
    #[expect(
        unsafe_code,
        reason = "ort keeps its own setter private; the session is live and both strings are static"
    )]
    let result = unsafe {
        ort::Error::result_from_status((ort::api().SetEpDynamicOptions)(
            session.ptr_mut(),
            &key,
            &value,
            1,
        ))
    };
    result.map_err(failed)
}

impl Sharing {
    pub(crate) fn of(shared: bool, index: usize, count: usize) -> Self {
        match (shared && count > 1, index + 1 == count) {
            (false, _) => Self::None,
            (true, false) => Self::More,
            (true, true) => Self::Last,
        }
    }
}
