//! The one error type. Messages name the file, the cause and the remedy; codes are for programs.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, coarsely. The npm package exposes [`ErrorKind::code`], so codes never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file could not be found, read or written.
    Io,
    /// A checkpoint, tokenizer or text is malformed.
    Input,
    /// The input is sound, but asks for something that hexquant or the HTP does not do.
    Unsupported,
    Recipe,
    /// A `.hexq` file is damaged, or is not one.
    Artifact,
    /// The GPU or the NPU is missing or failed.
    Device,
    /// Another run is doing the same job.
    Busy,
}

impl ErrorKind {
    pub fn code(self) -> &'static str {
        match self {
            Self::Io => "io",
            Self::Input => "bad-input",
            Self::Unsupported => "unsupported",
            Self::Recipe => "bad-recipe",
            Self::Artifact => "bad-artifact",
            Self::Device => "device",
            Self::Busy => "busy",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    /// Prefixes the message with the file, or the place in it, that caused the error.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self {
            kind: self.kind,
            message: format!("{place}: {}", self.message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] of the named [`ErrorKind`] from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error { kind: $crate::ErrorKind::$kind, message: format!($($message)+) }
    };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    }};
}
