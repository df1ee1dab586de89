//! `hexquant doctor` and `hexquant verify`.

use std::path::PathBuf;

use clap::Args;
use hexquant_core::{Result, ensure, error};
use hexquant_qnn::doctor::Surroundings;
use hexquant_qnn::output::Scratch;
use hexquant_qnn::{Comparison, Compiled, Device, Libraries, Model, Platform, Settings, Soc};
use serde_json::json;

use crate::terminal::{note, print};

#[derive(Args)]
pub struct DoctorArguments {
    /// The chip [default: this device's]
    #[arg(long)]
    soc: Option<Soc>,
    /// The platform whose libraries to check [default: this machine]
    #[arg(long, value_name = "PLATFORM")]
    target: Option<Platform>,
    /// The folder of QNN's libraries, such as a bundle's lib [default: where `setup` puts them]
    #[arg(long, value_name = "DIR")]
    libraries: Option<PathBuf>,
    /// An Android app's module, to check its manifest and build.gradle
    #[arg(long, value_name = "DIR")]
    app: Option<PathBuf>,
    /// A board's or a laptop's file system, such as a mounted image [default: this machine's, if it is the target]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct VerifyArguments {
    /// A .hexq file. A compiled folder alone gets only its checksums and its probe checked
    artifact: PathBuf,
    /// A folder compiled from the file, to compare shard by shard
    compiled: Option<PathBuf>,
    /// The chip [default: this device's, or SM8650 on the emulator]
    #[arg(long)]
    soc: Option<Soc>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn doctor(
    DoctorArguments {
        soc,
        target,
        libraries,
        app,
        root,
        json,
    }: DoctorArguments,
) -> Result<()> {
    let libraries = Libraries::locate(
        target.map_or_else(Platform::host, Ok)?,
        libraries.as_deref(),
    )?;
    let here = Surroundings::here(libraries, soc);
    let surroundings = Surroundings {
        app,
        root: root.or(here.root.clone()),
        ..here
    };
    let findings = surroundings.diagnose();
    let problems = findings
        .iter()
        .filter(|finding| finding.problem.is_some())
        .count();
    let (platform, soc) = (
        surroundings.libraries.platform,
        surroundings.soc.ok().map(|soc| soc.part),
    );
    if json {
        print(&format!(
            "{}\n",
            json!({ "ok": problems == 0, "platform": platform.name(), "soc": soc, "findings": findings })
        ))?;
    } else {
        let kind = if platform == Platform::LinuxX64 {
            ", with the HTP emulator"
        } else {
            ""
        };
        print(&format!(
            "{}{kind}, for {}\n",
            platform.name(),
            soc.unwrap_or("an unknown chip")
        ))?;
        findings
            .iter()
            .try_for_each(|finding| print(&format!("{finding}\n")))?;
    }
    ensure!(problems == 0, Device, "{problems} of the checks failed");
    Ok(())
}

pub async fn verify(
    VerifyArguments {
        artifact,
        compiled,
        soc,
        json,
    }: VerifyArguments,
) -> Result<()> {
    // A cache of its own, so that no earlier success stands in for the checks.
    let scratch = Scratch::new()?;
    let cache = Some(scratch.path().to_owned());
    let model = Model::open(
        compiled.as_ref().unwrap_or(&artifact),
        Settings {
            device: Device::Htp,
            soc,
            cache,
            ..Settings::default()
        },
    )?;
    let ((runtime, soc), mut comparisons) =
        (model.htp().expect("the HTP was asked for"), Vec::new());
    note(&format!("Verifying on {}", model.device_name()));
    if !artifact.is_dir() {
        let whole = Model::read(&artifact).await?;
        let compiled = compiled
            .as_ref()
            .map(|folder| Compiled::open(&folder.join(soc.part), &whole, soc, &runtime.version))
            .transpose()?;
        let show = |Comparison {
                        name,
                        decibels,
                        agrees,
                    }: &Comparison| {
            let figure = decibels.map_or("codes".into(), |decibels| format!("{decibels:.0} dB"));
            note(&format!(
                "{}  {figure:>6}  {name}",
                if *agrees { "ok  " } else { "FAIL" }
            ));
        };
        comparisons = hexquant_qnn::verify(runtime, &whole, soc, compiled.as_ref(), &show).await?;
    }
    let outcome = match comparisons.iter().find(|comparison| !comparison.agrees) {
        Some(Comparison { name, .. }) => Err(error!(
            Device,
            "the first to diverge from the simulator is {name}. Compile again; if it still does, give those layers \
             another type in the recipe."
        )),
        // Small errors in each block can add up, so the whole model must pass the probe too.
        None if model.artifact.codec().is_ok() => model.codec(None).map(drop),
        None => model.language(0).map(drop),
    };
    let device = model.device_name();
    if json {
        print(&format!(
            "{}\n",
            json!({ "ok": outcome.is_ok(), "device": device, "comparisons": comparisons })
        ))?;
    } else if outcome.is_ok() {
        print(&format!(
            "{} agrees with the simulator.\n",
            device.replacen('t', "T", 1)
        ))?;
    }
    outcome
}
