//! Values and errors across the boundary with JavaScript.

use hexquant_core::{Error, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::{JsCast, JsValue};

/// Becomes a JavaScript `Error` whose name is the stable code, since a name survives the trip out of a worker.
pub struct Failure(Error);

pub type Result<T> = std::result::Result<T, Failure>;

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
    thrown
        .dyn_ref::<js_sys::Error>()
        .map_or_else(|| format!("{thrown:?}"), |error| error.message().into())
}

pub fn to_js(value: &impl Serialize) -> JsValue {
    value
        .serialize(&serde_wasm_bindgen::Serializer::json_compatible())
        .expect("plain data")
}

/// Goes by way of JSON values, because only then does serde see, and refuse, a misspelt key.
pub fn from_js<T: DeserializeOwned>(value: JsValue, what: &str) -> Result<T> {
    let value =
        serde_wasm_bindgen::from_value(value).map_err(|cause| error!(Input, "{what}: {cause}"))?;
    Ok(serde_json::from_value(value).map_err(|cause| error!(Input, "{what}: {cause}"))?)
}
