//! Opens a `.hexq` file or a compiled folder on the best device, compiling and checking once.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hexquant_core::artifact::{Artifact, checksum};
use hexquant_core::backend::{self, Backend, DeviceChoice};
use hexquant_core::runtime::{CodecSimulator, CodecStep, Simulator, Step};
use hexquant_core::{Error, Result, ensure, error};
use pollster::block_on;

use crate::cache::Cache;
use crate::compile::{DEFAULT_CONTEXT, HOST_FILE, Job, max_context};
use crate::{Chat, CompileOptions, Compiled, EMULATED, Htp, HtpCodec, Runtime, Soc, files};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// The HTP on a Snapdragon, for a compiled folder, or if a chip is named. Otherwise the CPU.
    #[default]
    Auto,
    /// The simulator, on the CPU or through wgpu.
    Cpu,
    Gpu,
    /// The NPU or, on x86-64 Linux, Qualcomm's emulator of it.
    Htp,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: Device,
    /// The default is the one detected or, on the emulator, a compiled folder's first or SM8650.
    pub soc: Option<Soc>,
    /// The folder of ONNX Runtime and QNN. See [`crate::Libraries::locate`] for the default.
    pub libraries: Option<PathBuf>,
    /// Where compiled binaries are kept. The default is `HEXQUANT_CACHE`, or else the user's cache.
    pub cache: Option<PathBuf>,
    /// The tokens that a conversation may hold. A compiled folder has its own.
    pub context: Option<usize>,
}

/// A language model or a codec, and the device that it will run on.
pub struct Model {
    pub artifact: Artifact,
    /// A compiled folder, if it came from one.
    folder: Option<PathBuf>,
    settings: Settings,
    place: Place,
    /// Why a Snapdragon is not using its NPU, although no device was named.
    fallback: Option<Error>,
}

enum Place {
    Simulator(Rc<dyn Backend>),
    Htp(&'static Runtime, Soc),
}

impl Model {
    /// Reads only the header. Weights load with [`Model::chat`] or [`Model::codec`].
    pub fn open(path: &Path, settings: Settings) -> Result<Self> {
        let folder = path.is_dir().then(|| path.to_owned());
        let artifact = block_on(Self::read(path))?;
        let (device, compiled_for) = (
            settings.device,
            folder.as_deref().map(Compiled::socs_in).unwrap_or_default(),
        );
        let wanted = device == Device::Htp
            || device == Device::Auto && (folder.is_some() || settings.soc.is_some());
        let mut fallback = None;
        let soc = match settings.soc {
            _ if matches!(device, Device::Cpu | Device::Gpu) => {
                ensure!(
                    settings.soc.is_none(),
                    Input,
                    "--soc goes only with --device htp"
                );
                ensure!(
                    folder.is_none(),
                    Input,
                    "{} is compiled for the HTP. For the CPU or a GPU, give the .hexq file.",
                    path.display()
                );
                None
            }
            _ if EMULATED => wanted.then(|| {
                settings
                    .soc
                    .or(compiled_for.first().copied())
                    .unwrap_or(Soc::EMULATOR_DEFAULT)
            }),
            named => match (named, Soc::detect()) {
                (Some(named), Ok(found)) if named != found => {
                    return Err(error!(
                        Input,
                        "this device is an {}, not an {}. Leave --soc out.", found.part, named.part
                    ));
                }
                (None, Err(unknown)) if wanted => return Err(unknown),
                (None, Err(unknown)) => {
                    fallback = Soc::is_qualcomms().then_some(unknown);
                    None
                }
                (named, found) => named.or(found.ok()),
            },
        };
        let place = match soc {
            Some(soc) => Place::Htp(Runtime::get(settings.libraries.as_deref())?, soc),
            // A token or a frame at a time is too little work to gain from a GPU.
            None => Place::Simulator(block_on(backend::open(if device == Device::Gpu {
                DeviceChoice::Gpu
            } else {
                DeviceChoice::Cpu
            }))?),
        };
        Ok(Self {
            artifact,
            folder,
            settings,
            place,
            fallback,
        })
    }

    /// The artifact in a `.hexq` file, or what a compiled folder keeps of it.
    pub async fn read(path: &Path) -> Result<Artifact> {
        if !path.is_dir() {
            return files::open_artifact(path).await;
        }
        let host = path.join(HOST_FILE);
        ensure!(
            host.exists(),
            Io,
            "{} has no {HOST_FILE}. Give a .hexq file, or the folder that `hexquant compile` made.",
            path.display()
        );
        Artifact::open_stub(files::open(&host)?).await
    }

    /// Such as "the HTP emulator (SM8650, v75)".
    pub fn device_name(&self) -> String {
        match &self.place {
            Place::Simulator(backend) => backend.info().to_string(),
            Place::Htp(_, soc) => {
                format!(
                    "the HTP{} ({}, v{})",
                    if EMULATED { " emulator" } else { "" },
                    soc.part,
                    soc.architecture
                )
            }
        }
    }

    /// Why it runs slower than it might, if it does. Loading the weights may add to these, and each is given once.
    pub fn take_notices(&mut self) -> Vec<String> {
        let fallback = self
            .fallback
            .take()
            .map(|cause| format!("This runs on the CPU, not on the NPU: {cause}"));
        fallback
            .into_iter()
            .chain(self.htp().and_then(|(runtime, _)| runtime.take_notice()))
            .collect()
    }

    /// Whether it came from a compiled folder.
    pub fn is_compiled(&self) -> bool {
        self.folder.is_some()
    }

    /// QNN and the chip, unless it runs in the simulator.
    pub fn htp(&self) -> Option<(&'static Runtime, Soc)> {
        if let Place::Htp(runtime, soc) = self.place {
            Some((runtime, soc))
        } else {
            None
        }
    }

    /// Starts a conversation, with its own cache.
    pub fn chat(&self, system: Option<&str>) -> Result<Chat> {
        let tokenizer = block_on(self.artifact.tokenizer())?;
        Ok(Chat::new(
            tokenizer,
            self.language(DEFAULT_CONTEXT)?,
            system,
        ))
    }

    /// The model with a cache of at least `needed` tokens, unless the settings or a compiled folder give another.
    pub fn language(&self, needed: usize) -> Result<Box<dyn Step>> {
        self.artifact.language()?;
        let (runtime, options) = match &self.place {
            Place::Htp(runtime, _) => (runtime, self.language_options(needed)),
            Place::Simulator(backend) => {
                let context = self
                    .settings
                    .context
                    .unwrap_or(needed.min(max_context(&self.artifact)));
                CompileOptions {
                    context: self.settings.context,
                    ..Default::default()
                }
                .resolve(&self.artifact)?;
                return Ok(Box::new(block_on(Simulator::new(
                    backend.clone(),
                    &self.artifact,
                    context,
                ))?));
            }
        };
        let probe = |model: &mut Htp| block_on(self.artifact.probe.check_language(model));
        let mut model = self.checked(
            options,
            |compiled| Htp::load(runtime, &self.artifact, compiled),
            probe,
        )?;
        model.rest();
        Ok(Box::new(model))
    }

    /// The codec, with the state of one stream each way. Use it through [`crate::Encoder`] and [`crate::Decoder`].
    pub fn codec(&self, codebooks: Option<usize>) -> Result<Box<dyn CodecStep>> {
        self.artifact.codec()?;
        let runtime = match &self.place {
            Place::Htp(runtime, _) => runtime,
            Place::Simulator(backend) => {
                return Ok(Box::new(CodecSimulator::new(
                    backend.clone(),
                    &self.artifact,
                    codebooks,
                )?));
            }
        };
        let probe = |model: &mut HtpCodec| block_on(self.artifact.probe.check_codec(model));
        let options = CompileOptions {
            codebooks,
            ..Default::default()
        };
        let mut model = self.checked(
            options,
            |compiled| HtpCodec::load(runtime, &self.artifact, compiled),
            probe,
        )?;
        model.rest();
        Ok(Box::new(model))
    }

    /// The model for one reply. On the HTP its context does not follow the reply's length, so that a longer reply
    /// needs no new binaries.
    pub fn language_for_reply(&self, prompt_len: usize, needed: usize) -> Result<Box<dyn Step>> {
        const LEAST_REPLY_ROOM: usize = 512;
        self.language(if self.htp().is_some() {
            DEFAULT_CONTEXT.max(prompt_len + LEAST_REPLY_ROOM)
        } else {
            needed
        })
    }

    /// Sizes go in powers of two, so that a few binaries serve every prompt.
    pub fn language_options(&self, needed: usize) -> CompileOptions {
        let rounded = self.folder.is_none().then(|| {
            needed
                .max(64)
                .next_power_of_two()
                .min(max_context(&self.artifact))
        });
        CompileOptions {
            context: self.settings.context.or(rounded),
            ..Default::default()
        }
    }

    /// Loads the binaries. The first time that this machine does so, it checks their arithmetic with the probe.
    fn checked<T>(
        &self,
        options: CompileOptions,
        load: impl Fn(&Compiled) -> Result<T>,
        probe: impl Fn(&mut T) -> Result<()>,
    ) -> Result<T> {
        let compiled = self.compiled(options)?;
        let mut model = load(&compiled)?;
        let fingerprint = compiled.fingerprint(self.htp().expect("it has binaries").0);
        let cache = Cache::locate(self.settings.cache.as_deref()).ok();
        if !cache
            .as_ref()
            .is_some_and(|cache| cache.has_passed(&fingerprint))
        {
            probe(&mut model).map_err(|cause| self.miscomputes(&cause))?;
            cache.inspect(|cache| cache.note_passed(&fingerprint));
        }
        Ok(model)
    }

    fn miscomputes(&self, cause: &Error) -> Error {
        let device = self.device_name();
        error!(
            Device,
            "{device} computes this model wrongly: {cause}. Run `hexquant verify` to find where, or use --device cpu."
        )
    }

    /// The folder's binaries for this chip or, for a `.hexq` file, the cache's, which are made if they are not sound.
    /// Every file is checked each time, since damage changes neither a file's size nor its date.
    pub fn compiled(&self, options: CompileOptions) -> Result<Compiled> {
        let (runtime, soc) = self.htp().ok_or_else(|| {
            error!(
                Input,
                "only the HTP has compiled binaries. Use --device htp."
            )
        })?;
        let open = |folder: &Path| Compiled::open(folder, &self.artifact, soc, &runtime.version);
        if let Some(folder) = &self.folder {
            let (name, socs) = (folder.display(), Compiled::socs_in(folder));
            let parts = Vec::from_iter(socs.iter().map(|soc| soc.part)).join(", ");
            ensure!(
                socs.contains(&soc),
                Unsupported,
                "{name} was compiled for [{parts}], not for {0}. Compile it with --soc {0}.",
                soc.part
            );
            let compiled = open(&folder.join(soc.part))?;
            let shape = compiled.shape();
            for (what, wanted, found) in [
                ("context", options.context, shape.past),
                ("codebooks", options.codebooks, shape.codebooks),
            ] {
                ensure!(
                    wanted.is_none_or(|wanted| wanted == found),
                    Input,
                    "{name} was compiled with --{what} {found}. Compile it again for another."
                );
            }
            return compiled.check_files().map(|()| compiled);
        }
        let options = CompileOptions {
            emulator: EMULATED,
            ..options
        };
        let (shards, shapes) = options.resolve(&self.artifact)?;
        // Embeddings are later read a row at a time, which no checksum covers.
        block_on(self.artifact.verify())?;
        let cache = Cache::locate(self.settings.cache.as_deref())?;
        let settings = checksum(format!("{shapes:?}{}", hexquant_core::BUILD).as_bytes());
        let entry = cache.entry(&format!(
            "{}-{}-qnn{}-{settings}",
            self.artifact.id, soc.part, runtime.version
        ))?;
        if let Some(compiled) = open(&entry.folder)
            .ok()
            .filter(|compiled| compiled.check_files().is_ok())
        {
            return Ok(compiled);
        }
        _ = fs::remove_dir_all(&entry.folder);
        let job = Job {
            runtime,
            artifact: &self.artifact,
            soc,
            shapes: &shapes,
            shared: options.shares_weights(),
        };
        let compiled = block_on(job.run(&shards, &entry.folder, &|_| ()));
        cache.trim();
        compiled
    }
}
