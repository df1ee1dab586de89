//! `hexquant setup`.

use std::path::PathBuf;

use clap::Args;
use hexquant_qnn::{Platform, Result, install};

use crate::terminal::print;

#[derive(Args)]
pub struct SetupArguments {
    /// linux-x64, linux-arm64, windows-x64, windows-arm64 or android [default: this machine]
    #[arg(long, value_name = "PLATFORM")]
    target: Option<Platform>,
    /// A folder of the pinned wheels, of Android's .aar files, or Qualcomm's SDK
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
}

pub fn setup(arguments: SetupArguments) -> Result<()> {
    let platform = arguments.target.map_or_else(Platform::host, Ok)?;
    let folder = install(platform, arguments.from.as_deref())?;
    print(&format!(
        "The QNN runtime is in {}, with Qualcomm's licence for it.\n",
        folder.display()
    ))
}
