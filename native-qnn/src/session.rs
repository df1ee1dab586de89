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
use crate::{GraphAudit, Libraries, Platform, Soc, files};

const PROVIDER: &str = "QNNExecutionProvider";
/// A failure keeps only the first lines of QNN's log, which name the cause.
const MAX_LOGGED_ERRORS: usize = 6;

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
    /// The graph shares with no other.
    None,
    /// More graphs follow, which share this one's weights.
    More,
    Last,
}

/// The provider's options. Each one that is left out gives worse or slower answers, and no error.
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
        // The highest level of optimisation takes a tenth off a prompt's time.
        ("htp_graph_finalization_optimization_mode", "3".into()),
    ]
}

pub(crate) fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Device, "QNN failed: {cause}")
}

/// These mutexes guard nothing that a panic could leave half-changed, so a poisoned one is used as it is.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
        _ = doctor::LOADED_EARLY.set(doctor::qnn_is_loaded_without_skel_path());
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
            let mut log = lock(&log);
            if level >= LogLevel::Error && log.len() < MAX_LOGGED_ERRORS {
                log.push(message.into());
            }
        };
        // A system library that is missing shows here first.
        let unloadable = |cause: String| {
            let surroundings = Surroundings::here(libraries.clone(), None);
            failed(doctor::explain(&cause, &surroundings))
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

    /// Waits until no other thread is using QNN.
    pub(crate) fn turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub(crate) fn notify(&self, notice: String) {
        *lock(&self.notice) = Some(notice);
    }

    pub(crate) fn take_notice(&self) -> Option<String> {
        lock(&self.notice).take()
    }

    /// One of QNN's failures, with its log and what the doctor makes of it.
    pub(crate) fn explained(&self, cause: impl std::fmt::Display, soc: Option<Soc>) -> Error {
        let mut lines = vec![cause.to_string()];
        lines.append(&mut lock(&self.errors));
        let surroundings = Surroundings::here(self.libraries.clone(), soc);
        failed(doctor::explain(&lines.join("\n"), &surroundings))
    }

    /// Compiles an ONNX model wholly for the HTP, and says what QNN made of its weights.
    pub fn audit(&self, model: &[u8], options: &[(&str, String)]) -> Result<GraphAudit> {
        let folder = Scratch::new()?;
        let output = folder.path().join("graph.onnx");
        self.compile(model, options, &output, Sharing::None)
    }

    /// Compiles and audits a model. It writes `output`, a small ONNX model that names the context binary beside it.
    pub(crate) fn compile(
        &self,
        model: &[u8],
        options: &[(&str, String)],
        output: &Path,
        sharing: Sharing,
    ) -> Result<GraphAudit> {
        // The scratch folder goes beside the output, since an Android app has no temporary folder.
        let scratch = Scratch::inside(&output.with_file_name(""))?;
        // A graph is named after its file. From memory, those that share a context would get one name.
        let source = scratch.path().join("source.onnx");
        let dumps = scratch.path().join("dumps");
        files::make_folder(&dumps)?;
        files::write(&source, model)?;
        let dump_options = [
            ("dump_json_qnn_graph", "1".into()),
            ("json_qnn_graph_dir", dumps.display().to_string()),
        ];
        let output = output.display().to_string();
        let entries = [
            ("ep.context_enable", "1"),
            ("ep.context_embed_mode", "0"),
            ("ep.context_file_path", &output),
        ];
        let options = [options, &dump_options].concat();
        let mut builder = self.builder(&options, &entries, sharing)?;
        builder
            .commit_from_file(source)
            .map_err(|cause| self.explained(cause, None))?;
        GraphAudit::read(&dumps)
    }

    pub(crate) fn open(&self, compiled: &Path, soc: Soc, sharing: Sharing) -> Result<Session> {
        let mut options = provider_options(soc);
        if self.libraries.platform.is_device() {
            options.push(("htp_performance_mode", "burst".into()));
            options.push(("enable_htp_shared_memory_allocator", "1".into()));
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
        lock(&self.errors).clear();
        let backend = [(
            "backend_path",
            self.libraries.qnn("QnnHtp").display().to_string(),
        )];
        let options: Vec<_> = options
            .iter()
            .chain(&backend)
            .map(|(key, value)| (format!("{PROVIDER}.{key}"), value.clone()))
            .collect();
        // The device is found by its provider's name, because the emulator calls itself a CPU.
        // Where there is a real NPU, that comes first.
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
        for (key, value) in entries.iter().chain(sharing.config_entries()) {
            builder = builder.with_config_entry(key, value).map_err(failed)?;
        }
        builder = builder.with_log_level(LogLevel::Error).map_err(failed)?;
        builder = builder.with_intra_threads(1).map_err(failed)?;
        builder = builder.with_disable_cpu_fallback().map_err(failed)?;
        builder
            .with_devices([device], Some(&options))
            .map_err(failed)
    }
}

/// Votes for the NPU's highest clocks, or for low ones. A vote holds until the next.
pub(crate) fn vote_for_power(session: &mut Session, burst: bool) -> Result<()> {
    let key = c"ep.dynamic.qnn_htp_performance_mode".as_ptr();
    let mode = if burst { c"burst" } else { c"power_saver" };
    let value = mode.as_ptr();
    let set_options = ort::api().SetEpDynamicOptions;
    #[expect(
        unsafe_code,
        reason = "ort keeps its own setter private; the session is live and both strings are static"
    )]
    let result = unsafe {
        let status = set_options(session.ptr_mut(), &key, &value, 1);
        ort::Error::result_from_status(status)
    };
    result.map_err(failed)
}

impl Sharing {
    /// The place of the graph at `index`, among `count` that share their weights if `shared`.
    pub(crate) fn of(shared: bool, index: usize, count: usize) -> Self {
        if !shared || count <= 1 {
            Self::None
        } else if index + 1 == count {
            Self::Last
        } else {
            Self::More
        }
    }

    fn config_entries<'a>(self) -> &'a [(&'a str, &'a str)] {
        const SHARE: (&str, &str) = ("ep.share_ep_contexts", "1");
        const STOP: (&str, &str) = ("ep.stop_share_ep_contexts", "1");
        match self {
            Self::None => &[],
            Self::More => &[SHARE],
            Self::Last => &[SHARE, STOP],
        }
    }
}
