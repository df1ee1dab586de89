//! `hexquant bundle`: one folder with the model, the libraries, the runner and a script that starts it.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use hexquant_core::artifact::Artifact;
use hexquant_core::{Result, ensure, error};
use hexquant_qnn::doctor::{self, Finding};
use hexquant_qnn::{Libraries, Platform, Runtime, files, is_newer, output};

use crate::bundled::{COMPILED_MODEL, LIBRARIES, LICENCE, UNCOMPILED_MODEL};
use crate::compile::CompileArguments;
use crate::terminal::{self, print};

const ON_ANDROID: &str = "/data/local/tmp/hexquant";

#[derive(Args)]
pub struct BundleArguments {
    #[command(flatten)]
    compile: CompileArguments,
    /// android, linux-arm64 or windows-arm64
    #[arg(long, value_name = "PLATFORM")]
    target: Platform,
    /// The device build of hexquant [default: the one that cargo built for the target, if it did]
    #[arg(long, value_name = "FILE")]
    runner: Option<PathBuf>,
    /// Carry the .hexq file, and let the device compile it. A host that can't compile always does
    #[arg(long, conflicts_with_all = ["context", "prefill", "shards", "codebooks"])]
    no_compile: bool,
    /// Push the folder to the Android device that adb sees, and start it
    #[arg(long)]
    adb: bool,
}

fn runner_name(target: Platform) -> &'static str {
    if target.is_windows() {
        "hexquant.exe"
    } else {
        "hexquant"
    }
}

fn build_command(target: Platform) -> String {
    let cargo = if target == Platform::Android {
        "cargo ndk --platform 31"
    } else {
        "cargo"
    };
    format!(
        "{cargo} build --release --package hexquant --no-default-features --target {}",
        target.triple()
    )
}

impl BundleArguments {
    fn find_runner(&self) -> Result<Option<PathBuf>> {
        let built = std::env::current_exe().ok().and_then(|own| {
            Some(
                own.parent()?
                    .parent()?
                    .join(self.target.triple())
                    .join("release")
                    .join(runner_name(self.target)),
            )
        });
        let Some(runner) = self.runner.clone().or(built.filter(|path| path.is_file())) else {
            return Ok(None);
        };
        let source = files::open(&runner)?;
        let start = pollster::block_on(source.read(0, source.size().min(4096) as usize))?;
        let is_arm = match self.target.is_windows() {
            true => start.windows(6).any(|header| header == b"PE\0\0\x64\xaa"),
            false => start.starts_with(b"\x7fELF") && start.get(18) == Some(&183),
        };
        let (name, target) = (runner.display(), self.target.name());
        ensure!(
            is_arm,
            Input,
            "{name} is not a program for {target}. Build one with `{}`.",
            build_command(self.target)
        );
        Ok(Some(runner))
    }

    fn copy_libraries(&self, libraries: &Libraries, compiles: bool, folder: &Path) -> Result<()> {
        let (target, qnn) = (self.target, libraries.qnn_folder());
        let mut wanted = libraries.essentials().to_vec();
        wanted.extend(
            self.compile
                .soc
                .iter()
                .flat_map(|&soc| libraries.stub_and_skel(soc)),
        );
        wanted.extend(compiles.then(|| libraries.qnn("QnnHtpPrepare")));
        let catalogues = self
            .compile
            .soc
            .iter()
            .map(|soc| qnn.join(format!("libqnnhtpv{}.cat", soc.architecture)));
        let notices = files::names_in(&qnn)
            .into_iter()
            .filter(|name| name.to_uppercase().contains("LICENSE") || name.contains("Notices"));
        let shared = libraries
            .runtime()
            .with_file_name(target.library("onnxruntime_providers_shared"));
        wanted.extend(
            catalogues
                .chain(notices.map(|name| qnn.join(name)))
                .chain([shared])
                .filter(|path| path.is_file()),
        );
        files::make_folder(folder)?;
        wanted.iter().try_for_each(|path| {
            files::copy(path, &folder.join(path.file_name().expect("it is a file")))
        })
    }
}

/// The runner finds the rest by itself. A copy may have lost its permission to run, and QNN loads its stubs by name.
fn launch_script(target: Platform) -> (&'static str, String) {
    if target.is_windows() {
        return ("run.cmd", "@\"%~dp0hexquant.exe\" %*\r\n".into());
    }
    let shell = if target == Platform::Android {
        "/system/bin/sh"
    } else {
        "/bin/sh"
    };
    let script = format!(
        r#"#!{shell}
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)
export LD_LIBRARY_PATH="$here/{LIBRARIES}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
[ -x "$here/hexquant" ] || chmod +x "$here/hexquant" || exit
exec "$here/hexquant" "$@"
"#
    );
    ("run.sh", script)
}

pub async fn bundle(arguments: BundleArguments) -> Result<()> {
    let BundleArguments {
        ref compile,
        target,
        adb,
        ..
    } = arguments;
    ensure!(
        target.is_device() && !compile.emulator,
        Input,
        "a bundle is for a device: android, linux-arm64 or windows-arm64"
    );
    ensure!(
        !adb || target == Platform::Android,
        Input,
        "--adb goes only with --target android"
    );
    let (artifact, runner) = (
        files::open_artifact(&compile.artifact).await?,
        arguments.find_runner()?,
    );
    ensure!(
        !adb || runner.is_some(),
        Input,
        "--adb needs the runner. Build it with `{}`.",
        build_command(target)
    );
    let libraries = Libraries::locate(target, None)?;
    doctor::check_libraries(&libraries, &compile.soc)
        .into_iter()
        .try_for_each(Finding::into_result)?;
    let on_device = arguments.no_compile || Platform::host().is_err();
    if !on_device {
        let (here, there) = (&Runtime::get(None)?.version, libraries.version()?);
        ensure!(
            !is_newer(here, &there),
            Unsupported,
            "this host compiles with QNN {here}, but the device's libraries are {there}, which can't load a newer \
             release's binaries. Give `setup --target` newer ones, from Maven or from Qualcomm's SDK. \
             For a small model, --no-compile lets the device compile."
        );
    }
    let model = if on_device {
        UNCOMPILED_MODEL
    } else {
        COMPILED_MODEL
    };
    let (script_name, script) = launch_script(target);
    let mut summary = String::new();
    let write = async |folder: &Path| {
        arguments.copy_libraries(&libraries, on_device, &folder.join(LIBRARIES))?;
        files::write(&folder.join(script_name), script)?;
        files::write(&folder.join(LICENCE), licence(&artifact))?;
        match &runner {
            Some(runner) => files::copy(runner, &folder.join(runner_name(target)))?,
            None => files::write(&folder.join("BUILD-THE-RUNNER.txt"), missing_runner(target))?,
        }
        if on_device {
            artifact.verify().await?;
            return files::copy(&compile.artifact, &folder.join(model));
        }
        files::make_folder(&folder.join(model))?;
        compile
            .compile_into(&artifact, &folder.join(model))
            .await
            .map(|made| summary = made)
    };
    output::write_folder(&compile.output, write).await?;
    let start = if target.is_windows() {
        script_name.into()
    } else {
        format!("sh {script_name}")
    };
    let missing = if runner.is_none() {
        missing_runner(target)
    } else {
        String::new()
    };
    print(&format!(
        "{summary}Wrote {}. Copy it to the device, and there type `{start}`.\n{missing}",
        compile.output.display()
    ))?;
    if adb {
        push_and_run(&compile.output)
    } else {
        Ok(())
    }
}

fn licence(artifact: &Artifact) -> &str {
    artifact
        .manifest
        .licence
        .as_deref()
        .unwrap_or("The model came with no licence file. Put its publisher's terms here before you share it.\n")
}

fn missing_runner(target: Platform) -> String {
    let (triple, name) = (target.triple(), runner_name(target));
    format!(
        "It lacks the runner. In hexquant's source, run\n  {}\nand copy target/{triple}/release/{name} into the bundle.\n",
        build_command(target)
    )
}

fn push_and_run(folder: &Path) -> Result<()> {
    let adb = |arguments: &[&str]| {
        // From inside the folder, so that its name reaches no shell and can't pass for an option.
        let status = Command::new("adb")
            .args(arguments)
            .current_dir(folder)
            .stdout(terminal::real_stdout())
            .status();
        let status = status.map_err(|cause| {
            error!(
                Device,
                "adb could not be started ({cause}). Install Android's platform tools."
            )
        })?;
        ensure!(
            status.success(),
            Device,
            "`adb {}` failed. The bundle is whole; check the device with `adb devices`.",
            arguments.join(" ")
        );
        Ok(())
    };
    adb(&["shell", "rm", "-rf", ON_ANDROID])?;
    adb(&["push", ".", ON_ANDROID])?;
    adb(&[
        "shell",
        if std::io::stdin().is_terminal() {
            "-t"
        } else {
            "-T"
        },
        "sh",
        &format!("{ON_ANDROID}/run.sh"),
    ])
}
