//! Errors and strings across the boundary. No panic crosses it.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use hexquant_core::{ErrorKind, Result, error};

/// After any but `OK`, `hexquant_last_error` says what went wrong and what to do.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum HexquantStatus {
    Ok,
    Io,
    BadInput,
    Unsupported,
    BadArtifact,
    Device,
    /// Another call is using this model.
    Busy,
    /// A fault in hexquant. Close the model.
    Internal,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failure, valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn hexquant_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// Reads a C string. A null pointer gives `None`.
pub(crate) unsafe fn string<'a>(pointer: *const c_char) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    let bytes = unsafe { CStr::from_ptr(pointer) };
    let text = bytes
        .to_str()
        .map_err(|_| error!(Input, "a string is not UTF-8"))?;
    Ok(Some(text))
}

pub(crate) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| error!(Input, "{name} is null"))
}

/// Runs one call of the interface, and turns its error or its panic into a status and a message.
pub(crate) fn guarded(call: impl FnOnce() -> Result<()>) -> HexquantStatus {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => HexquantStatus::Ok,
        Ok(Err(error)) => {
            LAST_ERROR.set(c_string(&error.message));
            status_of(error.kind)
        }
        Err(_) => {
            LAST_ERROR.set(c"hexquant failed inside. Close the model, and report this.".into());
            HexquantStatus::Internal
        }
    }
}

fn status_of(kind: ErrorKind) -> HexquantStatus {
    match kind {
        ErrorKind::Io => HexquantStatus::Io,
        ErrorKind::Input | ErrorKind::Recipe => HexquantStatus::BadInput,
        ErrorKind::Unsupported => HexquantStatus::Unsupported,
        ErrorKind::Artifact => HexquantStatus::BadArtifact,
        ErrorKind::Device => HexquantStatus::Device,
        ErrorKind::Busy => HexquantStatus::Busy,
    }
}
