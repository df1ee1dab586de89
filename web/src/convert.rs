//! Values and errors across the boundary with JavaScript.

use std::fmt::Display;

use hexquant_core::{Error, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::{JsCast, JsValue};

/// A failure becomes a JavaScript `Error` whose name is the stable code, since a name survives the
/// trip out of a worker.
pub struct Failure(Error);

pub type Result<T> = std::result::Result<T, Failure>;

/// The result of a call into JavaScript, which may throw anything.
pub type Thrown<T> = std::result::Result<T, JsValue>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Failure> for JsValue {
    fn from(Failure(error): Failure) -> Self {
        let thrown = js_sys::Error::new(&error.message);
        thrown.set_name(error.kind.code());
        thrown.into()
    }
}

/// The message of something that JavaScript threw.
pub fn describe(thrown: &JsValue) -> String {
    match thrown.dyn_ref::<js_sys::Error>() {
        Some(error) => error.message().into(),
        None => format!("{thrown:?}"),
    }
}

pub fn to_js(value: &impl Serialize) -> JsValue {
    let serializer = serde_wasm_bindgen::Serializer::json_compatible();
    value.serialize(&serializer).expect("plain data")
}

/// This goes by way of JSON values, because only then does serde see, and refuse, a misspelt key.
pub fn from_js<T: DeserializeOwned>(value: JsValue, what: &str) -> Result<T> {
    let invalid = |cause: &dyn Display| error!(Input, "{what}: {cause}");
    let json = serde_wasm_bindgen::from_value(value).map_err(|cause| invalid(&cause))?;
    let parsed = serde_json::from_value(json).map_err(|cause| invalid(&cause))?;
    Ok(parsed)
}
