//! hexquant's runner, for apps. `include/hexquant.h` is generated from this crate.
//!
//! Strings are UTF-8 and end in a zero. Each pointer is null, or valid for the call.
#![expect(
    unsafe_code,
    clippy::missing_safety_doc,
    reason = "a C interface, with the one contract above"
)]

mod status;

use std::ffi::{CString, c_char, c_void};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, TryLockError};

use hexquant_core::{Result, ensure, error};
use hexquant_qnn::doctor::{Finding, Surroundings};
use hexquant_qnn::{
    Chat, CodecStep, Decoder, Device, Encoder, GenerationOptions, Libraries, Model, Platform,
    Settings, StopReason,
};
use pollster::block_on;

pub use crate::status::HexquantStatus;
use crate::status::{c_string, guarded, required, string};

/// Zeros give every default.
#[repr(C)]
pub struct HexquantSettings {
    /// The folder of ONNX Runtime and QNN: in an Android app, its `nativeLibraryDir`.
    pub libraries: *const c_char,
    /// A folder that the app may write compiled binaries to.
    pub cache: *const c_char,
    /// Such as "SM8650". The default is this device's.
    pub soc: *const c_char,
    /// A language model's system message.
    pub system: *const c_char,
    /// The tokens that a conversation may hold.
    pub context: u32,
    /// How many of a codec's codebooks to use.
    pub codebooks: u32,
    /// Runs the simulator on the CPU, in place of the NPU.
    pub on_cpu: bool,
}

/// Zeros take the likeliest token, for up to 256 of them. A null pointer in its place follows the model's own settings.
#[repr(C)]
pub struct HexquantSampling {
    pub max_tokens: u32,
    /// Below zero is the model's own.
    pub temperature: f32,
    /// For this and the next, zero is the model's own.
    pub top_k: u32,
    pub top_p: f32,
    pub seed: u64,
    /// Zero is the model's own, and one is none.
    pub repetition_penalty: f32,
    /// Asks a model that can think aloud to answer at once.
    pub no_think: bool,
}

impl HexquantSampling {
    fn options(&self) -> GenerationOptions {
        let defaults = GenerationOptions::default();
        let unless_zero = |value: f32| (value != 0.0).then_some(value);
        GenerationOptions {
            max_tokens: if self.max_tokens > 0 {
                self.max_tokens as usize
            } else {
                defaults.max_tokens
            },
            temperature: if self.temperature < 0.0 {
                None
            } else {
                Some(self.temperature)
            },
            top_k: (self.top_k > 0).then_some(self.top_k as usize),
            top_p: unless_zero(self.top_p),
            repetition_penalty: unless_zero(self.repetition_penalty),
            seed: self.seed,
            no_think: self.no_think,
            ..defaults
        }
    }
}

#[repr(C)]
pub enum HexquantStop {
    End,
    MaxTokens,
    ContextFull,
    Cancelled,
}

/// The sizes of a codec's frames.
#[repr(C)]
pub struct HexquantFormat {
    pub sample_rate: u32,
    pub samples: u32,
    pub codebooks: u32,
}

/// Gets text in whole characters, which is valid only during the call.
pub type HexquantText = Option<extern "C" fn(text: *const c_char, user: *mut c_void)>;

/// A language model with one conversation, or a codec with one stream each way. Any thread may use it, one at a time.
pub struct HexquantModel {
    state: Mutex<State>,
    cancelled: AtomicBool,
    notices: CString,
}

enum State {
    Chat(Box<Chat>),
    Codec(Box<Streams>),
}

struct Streams {
    model: Box<dyn CodecStep>,
    encoder: Encoder,
    decoder: Decoder,
}

impl State {
    fn codec(&mut self) -> Result<&mut Streams> {
        let Self::Codec(streams) = self else {
            return Err(error!(Unsupported, "this model is not an audio codec"));
        };
        Ok(streams)
    }
}

unsafe fn read_settings(given: *const HexquantSettings) -> Result<Settings> {
    let Some(given) = (unsafe { given.as_ref() }) else {
        return Ok(Settings {
            device: Device::Htp,
            ..Settings::default()
        });
    };
    Ok(Settings {
        device: if given.on_cpu {
            Device::Cpu
        } else {
            Device::Htp
        },
        soc: unsafe { string(given.soc) }?.map(str::parse).transpose()?,
        libraries: unsafe { string(given.libraries) }?.map(PathBuf::from),
        cache: unsafe { string(given.cache) }?.map(PathBuf::from),
        context: Some(given.context as usize).filter(|&context| context > 0),
    })
}

unsafe fn diagnose(settings: *const HexquantSettings) -> Result<Vec<Finding>> {
    let Settings { libraries, soc, .. } = unsafe { read_settings(settings) }?;
    Ok(Surroundings::here(
        Libraries::locate(Platform::host()?, libraries.as_deref())?,
        soc,
    )
    .diagnose())
}

unsafe fn with_state(
    model: *const HexquantModel,
    call: impl FnOnce(&mut State, &AtomicBool) -> Result<()>,
) -> HexquantStatus {
    guarded(|| {
        let model = required(unsafe { model.as_ref() }, "the model")?;
        match model.state.try_lock() {
            Ok(mut state) => call(&mut state, &model.cancelled),
            Err(TryLockError::WouldBlock) => Err(error!(Busy, "another call is using this model")),
            Err(TryLockError::Poisoned(_)) => Err(error!(
                Device,
                "an earlier call failed inside. Close the model."
            )),
        }
    })
}

/// Whether this device's chip, and the libraries, can run models on the NPU. If not, `hexquant_last_error` says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_device_supported(settings: *const HexquantSettings) -> bool {
    let status = guarded(|| {
        unsafe { diagnose(settings) }?
            .into_iter()
            .try_for_each(Finding::into_result)
    });
    matches!(status, HexquantStatus::Ok)
}

/// Checks each known reason why the NPU may fail to load, and gives `on_line` each result, with its fix.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_doctor(
    settings: *const HexquantSettings,
    on_line: HexquantText,
    user: *mut c_void,
) -> HexquantStatus {
    guarded(|| {
        let (on_line, findings) = (required(on_line, "on_line")?, unsafe {
            diagnose(settings)
        }?);
        findings
            .iter()
            .for_each(|finding| on_line(c_string(&finding.to_string()).as_ptr(), user));
        findings.into_iter().try_for_each(Finding::into_result)
    })
}

/// Opens a `.hexq` file, which is compiled the first time, or a compiled folder. `*model` is null on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_open(
    path: *const c_char,
    settings: *const HexquantSettings,
    model: *mut *mut HexquantModel,
) -> HexquantStatus {
    guarded(|| {
        let (result, given) =
            unsafe { (required(model.as_mut(), "the result")?, settings.as_ref()) };
        *result = std::ptr::null_mut();
        let mut opened = Model::open(
            required(unsafe { string(path) }?, "the path")?.as_ref(),
            unsafe { read_settings(settings) }?,
        )?;
        let state = match opened.artifact.codec() {
            Ok(config) => {
                let model = opened.codec(
                    given
                        .map(|given| given.codebooks as usize)
                        .filter(|&count| count > 0),
                )?;
                State::Codec(Box::new(Streams {
                    model,
                    encoder: Encoder::new(config, config.sampling_rate)?,
                    decoder: Decoder::default(),
                }))
            }
            Err(_) => State::Chat(Box::new(
                opened.chat(given.map_or(Ok(None), |given| unsafe { string(given.system) })?)?,
            )),
        };
        let notices = c_string(&opened.take_notices().join("\n"));
        let model = HexquantModel {
            state: Mutex::new(state),
            cancelled: AtomicBool::new(false),
            notices,
        };
        *result = Box::into_raw(Box::new(model));
        Ok(())
    })
}

/// Why the model runs slower than it might, for the app's log. It is usually empty, and lives as long as the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_notices(model: *const HexquantModel) -> *const c_char {
    unsafe { model.as_ref() }
        .map_or(c"", |model| &model.notices)
        .as_ptr()
}

/// Frees a model that no call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_close(model: *mut HexquantModel) {
    guarded(|| {
        drop((!model.is_null()).then(|| unsafe { Box::from_raw(model) }));
        Ok(())
    });
}

/// Adds a message to the conversation, and streams the reply to `on_text`. `sampling` and `stop` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_stream(
    model: *const HexquantModel,
    message: *const c_char,
    sampling: *const HexquantSampling,
    on_text: HexquantText,
    user: *mut c_void,
    stop: *mut HexquantStop,
) -> HexquantStatus {
    let reply = |state: &mut State, cancelled: &AtomicBool| {
        let State::Chat(chat) = state else {
            return Err(error!(Unsupported, "this model is not a language model"));
        };
        let (message, on_text) = (
            required(unsafe { string(message) }?, "the message")?,
            required(on_text, "on_text")?,
        );
        let options = unsafe { sampling.as_ref() }
            .map_or_else(GenerationOptions::default, HexquantSampling::options);
        cancelled.store(false, Ordering::Relaxed);
        let reply = chat.reply(message, options, |text| {
            on_text(c_string(text).as_ptr(), user);
            !cancelled.load(Ordering::Relaxed)
        })?;
        let reason = match reply.stop_reason {
            Some(StopReason::End) => HexquantStop::End,
            Some(StopReason::MaxTokens) => HexquantStop::MaxTokens,
            Some(StopReason::ContextFull) => HexquantStop::ContextFull,
            None => HexquantStop::Cancelled,
        };
        if !stop.is_null() {
            unsafe { stop.write(reason) };
        }
        Ok(())
    };
    unsafe { with_state(model, reply) }
}

/// Stops the reply that is being streamed, after its next piece. Any thread may call it, and so may `on_text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_cancel(model: *const HexquantModel) {
    if let Some(model) = unsafe { model.as_ref() } {
        model.cancelled.store(true, Ordering::Relaxed);
    }
}

/// Starts a new conversation, or new streams of audio. Call it when a stream ends, so that the NPU can cool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_reset(model: *const HexquantModel) -> HexquantStatus {
    let reset = |state: &mut State, _: &AtomicBool| {
        match state {
            State::Chat(chat) => chat.reset(),
            State::Codec(streams) => {
                streams.model.rest();
                let config = streams.model.config();
                (streams.encoder, streams.decoder) = (
                    Encoder::new(config, config.sampling_rate)?,
                    Decoder::default(),
                );
            }
        }
        Ok(())
    };
    unsafe { with_state(model, reset) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_codec_format(
    model: *const HexquantModel,
    format: *mut HexquantFormat,
) -> HexquantStatus {
    let describe = |state: &mut State, _: &AtomicBool| {
        let model = &state.codec()?.model;
        let [sample_rate, samples, codebooks] = [
            model.config().sampling_rate,
            model.config().frame_len(),
            model.codebooks(),
        ]
        .map(|size| size as u32);
        *required(unsafe { format.as_mut() }, "the format")? = HexquantFormat {
            sample_rate,
            samples,
            codebooks,
        };
        Ok(())
    };
    unsafe { with_state(model, describe) }
}

/// Encodes the stream's next frame: `samples` mono samples between -1 and 1, into `codebooks` codes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_encode_frame(
    model: *const HexquantModel,
    samples: *const f32,
    codes: *mut u16,
) -> HexquantStatus {
    let encode = |state: &mut State, _: &AtomicBool| {
        let Streams { model, encoder, .. } = state.codec()?;
        ensure!(
            !samples.is_null() && !codes.is_null(),
            Input,
            "the samples or the codes are null"
        );
        let samples = unsafe { std::slice::from_raw_parts(samples, model.config().frame_len()) };
        let made = block_on(encoder.push(&mut **model, samples))?;
        unsafe { codes.copy_from(made.as_ptr(), made.len()) };
        Ok(())
    };
    unsafe { with_state(model, encode) }
}

/// Decodes the stream's next frame: `codebooks` codes, into `samples` samples.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hexquant_decode_frame(
    model: *const HexquantModel,
    codes: *const u16,
    samples: *mut f32,
) -> HexquantStatus {
    let decode = |state: &mut State, _: &AtomicBool| {
        let Streams { model, decoder, .. } = state.codec()?;
        ensure!(
            !samples.is_null() && !codes.is_null(),
            Input,
            "the samples or the codes are null"
        );
        let codes = unsafe { std::slice::from_raw_parts(codes, model.codebooks()) };
        let made = block_on(decoder.push(&mut **model, codes.iter().map(|&code| code.into())))?;
        unsafe { samples.copy_from(made.as_ptr(), made.len()) };
        Ok(())
    };
    unsafe { with_state(model, decode) }
}
