//! The `hexquant` command: arguments and files in, text out. The work is the core's.

mod arguments;
mod audio;
#[cfg(feature = "host")]
mod bundle;
mod bundled;
mod compile;
mod diagnose;
mod display;
mod eval;
#[cfg(feature = "host")]
mod hub;
mod inputs;
mod model;
#[cfg(feature = "host")]
mod quantize;
mod run;
mod terminal;
#[cfg(feature = "host")]
mod workspace;

use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;

use hexquant_core::Result;
use hexquant_core::export::{hugging_face, onnx};
use hexquant_core::io::Sink;
use hexquant_qnn::files::{self, DiskFile};
use hexquant_qnn::{Libraries, Platform, output};
use serde_json::json;

use crate::arguments::{Arguments, Command, ExportFormat};
use crate::bundled::Bundle;
use crate::terminal::{note, print};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

fn main() -> ExitCode {
    let bundle = Bundle::around_this_program();
    let Arguments { command, threads } = bundled::arguments(bundle.as_ref());
    #[cfg(unix)]
    terminal::reserve_stdout();
    prepare_environment(bundle.as_ref(), &command);
    // By default glibc hands each large buffer back to the kernel, which must then zero its pages again.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in [
        (libc::M_MMAP_THRESHOLD, 32 << 20),
        (libc::M_TRIM_THRESHOLD, 256 << 20),
        (libc::M_TOP_PAD, 16 << 20),
        (libc::M_ARENA_MAX, 1),
    ] {
        #[expect(
            unsafe_code,
            reason = "it only sets a number, before any other thread exists"
        )]
        unsafe {
            libc::mallopt(setting, value);
        }
    }
    tidy_up_at_interrupt();
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads.map_or(0, Into::into))
        .stack_size(16 << 20)
        .build();
    // The command runs inside the pool, so that its own thread takes a share of every parallel loop.
    let result = match pool {
        Ok(pool) => pool.install(|| pollster::block_on(execute(command))),
        Err(cause) => Err(hexquant_core::error!(
            Device,
            "threads could not be started ({cause}). Lower --threads."
        )),
    };
    result.map_or_else(
        |error| {
            note(&format!("error: {error}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// A signal that the caller has chosen to ignore, as `nohup` does, stays ignored.
#[cfg_attr(
    unix,
    expect(unsafe_code, reason = "it installs no handler of its own")
)]
fn tidy_up_at_interrupt() {
    #[cfg(unix)]
    let ignore = |signal: &i32| unsafe { libc::signal(*signal, libc::SIG_IGN) };
    #[cfg(unix)]
    let ignored = Vec::from_iter(
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP]
            .into_iter()
            .filter(|signal| ignore(signal) == libc::SIG_IGN),
    );
    _ = ctrlc::set_handler(|| output::discard_and_exit(INTERRUPTED));
    #[cfg(unix)]
    ignored.iter().for_each(|signal| _ = ignore(signal));
}

#[expect(
    unsafe_code,
    reason = "it runs before any other thread exists to read the environment"
)]
fn prepare_environment(bundle: Option<&Bundle>, command: &Command) {
    let set_unless_given = |name: &str, value: &Path| {
        if std::env::var_os(name).is_none() {
            unsafe { std::env::set_var(name, value) };
        }
    };
    // With no desktop session, Mesa's GPU chooser prints errors that are none of the user's.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        set_unless_given("NODEVICE_SELECT", Path::new("1"));
    }
    // ONNX Runtime otherwise starts its telemetry, and leaves hidden files for it, before it can be told not to.
    set_unless_given("ORT_DISABLE_TELEMETRY", Path::new("1"));
    if let Some(bundle) = bundle {
        set_unless_given("HEXQUANT_LIBRARIES", &bundle.libraries());
        set_unless_given("HEXQUANT_CACHE", &bundle.cache());
    }
    // The doctor judges the environment as the user has it.
    if !matches!(command, Command::Doctor(_))
        && let Ok(libraries) = Platform::host().and_then(|host| Libraries::locate(host, None))
    {
        unsafe { hexquant_qnn::set_skel_path(&libraries) };
    }
}

async fn execute(command: Command) -> Result<()> {
    match command {
        #[cfg(feature = "host")]
        Command::Quantize(arguments) => quantize::quantize(arguments).await,
        #[cfg(feature = "host")]
        Command::Plan(arguments) => quantize::plan(arguments).await,
        Command::Inspect {
            artifact,
            json,
            recipe,
            no_check,
        } => inspect(&artifact, json, recipe, !no_check).await,
        Command::Eval(arguments) => eval::eval(arguments).await,
        Command::Run(arguments) => run::run(arguments).await,
        Command::Chat(arguments) => run::chat(arguments),
        Command::Encode(arguments) => audio::encode(arguments).await,
        Command::Decode(arguments) => audio::decode(arguments).await,
        Command::Compile(arguments) => compile::compile(arguments).await,
        #[cfg(feature = "host")]
        Command::Bundle(arguments) => bundle::bundle(arguments).await,
        Command::Verify(arguments) => diagnose::verify(arguments).await,
        Command::Doctor(arguments) => diagnose::doctor(arguments),
        Command::Export {
            artifact,
            to,
            output,
            context,
            codebooks,
        } => {
            let artifact = files::open_artifact(&artifact).await?;
            output::write_folder(&output, async |folder| {
                let create =
                    &|name: &str| Ok(DiskFile::open_or_create(&folder.join(name))? as Rc<dyn Sink>);
                match to {
                    ExportFormat::Hf => hugging_face::export(&artifact, create).await,
                    ExportFormat::Onnx => onnx::export(&artifact, context, codebooks, create).await,
                }
            })
            .await?;
            print(&format!("Wrote {}\n", output.display()))
        }
        Command::Setup { target, from } => {
            let folder =
                hexquant_qnn::install(target.map_or_else(Platform::host, Ok)?, from.as_deref())?;
            print(&format!(
                "The QNN runtime is in {}, with Qualcomm's licence for it.\n",
                folder.display()
            ))
        }
    }
}

async fn inspect(path: &Path, json: bool, recipe_only: bool, check: bool) -> Result<()> {
    let artifact = files::open_artifact(path).await?;
    if check {
        artifact.verify().await?;
    }
    let recipe = artifact.plan.recipe.to_toml();
    if recipe_only {
        return print(&recipe);
    }
    if json {
        let mut object = json!(artifact.summary());
        let manifest = &artifact.manifest;
        for (key, value) in [
            ("format_version", json!(manifest.format_version)),
            ("model", json!(manifest.model)),
            ("provenance", json!(manifest.provenance)),
            ("recipe", json!(recipe)),
            ("report", json!(artifact.report)),
        ] {
            object[key] = value;
        }
        return print(&format!("{object}\n"));
    }
    let report = artifact
        .report
        .as_ref()
        .map_or("It was made without a report.\n".into(), display::report);
    let (summary, provenance) = (
        display::summary(&artifact.summary(), ""),
        display::provenance(&artifact.manifest.provenance, artifact.codec().is_ok()),
    );
    print(&format!(
        "{summary}\n{provenance}{report}\n# Recipe\n{recipe}"
    ))
}
