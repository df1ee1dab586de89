//! An artifact in other tools' formats.

pub mod hugging_face;
pub mod onnx;

use std::rc::Rc;

use serde_json::Value;

use crate::Result;
use crate::io::Sink;

/// Makes the export's file of this name.
pub type Create<'a> = dyn Fn(&str) -> Result<Rc<dyn Sink>> + 'a;

async fn write_json(create: &Create<'_>, name: &str, value: &Value) -> Result<()> {
    create(name)?
        .append(format!("{value:#}\n").as_bytes())
        .await
}
