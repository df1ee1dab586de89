//! What the command prints. Whether anyone reads it changes neither the work nor the exit status.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use hexquant_core::{Result, error};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Drops control characters, so that text from a model or a file can't drive the terminal.
pub fn harmless(text: &str) -> String {
    text.chars()
        .filter(|&c| !c.is_control() || c == '\n' || c == '\t')
        .collect()
}

/// The real stdout, once [`reserve_stdout`] has run.
static STDOUT: OnceLock<File> = OnceLock::new();

/// Sends whatever libraries print to stderr. The emulator chatters on stdout, which would spoil `--json`.
#[cfg(unix)]
pub fn reserve_stdout() {
    if let Ok(real) = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdout(), 3) {
        _ = STDOUT.set(real.into());
        _ = rustix::stdio::dup2_stdout(rustix::stdio::stderr());
    }
}

/// For a child process, whose output is the user's too.
#[cfg(feature = "host")]
pub fn real_stdout() -> std::process::Stdio {
    STDOUT
        .get()
        .and_then(|real| real.try_clone().ok())
        .map_or_else(std::process::Stdio::inherit, Into::into)
}

pub fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// Says whether anyone still reads. One who has gone, such as `head`, has what it wanted.
pub fn print_if_read(text: &str) -> Result<bool> {
    let mut stdout: Box<dyn Write> = match STDOUT.get() {
        Some(real) => Box::new(real),
        None => Box::new(std::io::stdout()),
    };
    match stdout
        .write_all(harmless(text).as_bytes())
        .and_then(|()| stdout.flush())
    {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(error!(Io, "the output can't be written: {cause}")),
    }
}

/// A line on stderr. `eprintln!` would panic if that were closed.
pub fn note(line: &str) {
    _ = writeln!(std::io::stderr(), "{}", harmless(line));
}

/// A bar on stderr, which shows only on a terminal.
pub struct Bar(ProgressBar);

impl Bar {
    const STEPS: f32 = 1000.0;

    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg:12} {bar:40} {percent:>3}%  {eta} left")
            .expect("valid");
        Self(
            ProgressBar::new(Self::STEPS as u64)
                .with_style(style)
                .with_finish(ProgressFinish::AndClear),
        )
    }

    pub fn show(&self, stage: &'static str, fraction: f32) {
        if self.0.message() != stage {
            self.0.reset();
            self.0.set_message(stage);
        }
        self.0.set_position((fraction * Self::STEPS) as u64);
    }
}
