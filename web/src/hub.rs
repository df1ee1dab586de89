//! The Hugging Face Hub through `fetch`, which drops the token when a redirect leaves the origin.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use gloo_net::http::Request;
use gloo_timers::callback::Timeout;
use hexquant_core::checkpoint::hub::{Cache, Environment, Http, Hub, Response};
use hexquant_core::io::{Folder, MAX_TEXT_BYTES, read_text};
use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{
    AbortController, ReadableStreamDefaultReader, ReadableStreamReadResult, RequestCache,
    RequestCredentials,
};

use crate::convert::describe;
use crate::files::{JsFolder, LentFolder};

#[wasm_bindgen]
extern "C" {
    /// What Node knows of the user's account, and a browser does not.
    #[wasm_bindgen(typescript_type = "object")]
    pub type JsAccount;
    #[wasm_bindgen(method, getter)]
    fn home(this: &JsAccount) -> String;
    #[wasm_bindgen(method)]
    fn variable(this: &JsAccount, name: &str) -> Option<String>;
    #[wasm_bindgen(method)]
    fn folder(this: &JsAccount, path: &str) -> JsFolder;
}

pub async fn open(
    id: &str,
    endpoint: Option<String>,
    mut token: Option<String>,
    account: Option<JsAccount>,
) -> hexquant_core::Result<Hub> {
    let Some(account) = account else {
        let http = Fetch {
            stall_seconds: Environment::DEFAULT_STALL_SECONDS,
        };
        return Hub::new(
            Box::new(http),
            endpoint.as_deref(),
            id,
            token.as_deref(),
            None,
        );
    };
    let environment = Environment::read(&account.home(), |name| account.variable(name));
    let folder = |path: &str| Rc::new(LentFolder::new(account.folder(path)));
    // The account's token is for the account's Hub, and not for a server that the program names.
    if token.is_none() && endpoint.is_none() {
        token = match (
            environment.token,
            folder(".").open(&environment.token_path).await?,
        ) {
            (None, Some(file)) => Some(read_text(&*file).await?),
            (given, _) => given,
        };
    }
    let http = Fetch {
        stall_seconds: environment.stall_seconds,
    };
    let cache = Cache {
        folder: folder(&environment.cache),
        offline: environment.offline,
    };
    Hub::new(
        Box::new(http),
        endpoint.or(environment.endpoint).as_deref(),
        id,
        token.as_deref(),
        Some(cache),
    )
}

struct Fetch {
    stall_seconds: u32,
}

#[async_trait(?Send)]
impl Http for Fetch {
    async fn get(&self, url: &str, range: &str, token: Option<&str>) -> Result<Response, String> {
        let abort = AbortController::new().map_err(|cause| describe(&cause))?;
        // Each is called off when it is dropped.
        let watchdog = || {
            let abort = abort.clone();
            let stalled =
                move || abort.abort_with_reason(&js_sys::Error::new("the server sends nothing"));
            Timeout::new(self.stall_seconds.saturating_mul(1000), stalled)
        };
        let mut request = Request::get(url)
            .header("range", range)
            .cache(RequestCache::NoStore)
            .credentials(RequestCredentials::Omit)
            .abort_signal(Some(&abort.signal()));
        if let Some(token) = token {
            request = request.header("authorization", &format!("Bearer {token}"));
        }
        let waiting = watchdog();
        let response = request.send().await.map_err(|cause| cause.to_string())?;
        drop(waiting);
        let mut body = Vec::new();
        let reader = response.body().map(|stream| {
            stream
                .get_reader()
                .unchecked_into::<ReadableStreamDefaultReader>()
        });
        while let Some(reader) = &reader {
            let _waiting = watchdog();
            let piece = JsFuture::from(reader.read())
                .await
                .map_err(|cause| describe(&cause))?;
            let Ok(bytes) = piece
                .unchecked_into::<ReadableStreamReadResult>()
                .get_value()
                .dyn_into::<Uint8Array>()
            else {
                break;
            };
            body.extend(bytes.to_vec());
            if body.len() as u64 > MAX_TEXT_BYTES {
                abort.abort();
                return Err("the server ignores range requests".into());
            }
        }
        let headers = response.headers().entries().collect();
        Ok(Response {
            status: response.status(),
            headers,
            is_from_elsewhere: response.redirected(),
            body,
        })
    }

    async fn sleep(&self, duration: Duration) {
        gloo_timers::future::sleep(duration).await;
    }
}
