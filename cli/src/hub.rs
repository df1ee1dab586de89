//! The Hugging Face Hub over HTTPS, with the settings that its own tools read.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::checkpoint::hub::{Cache, Environment, Http, Hub, Response};
use hexquant_core::io::MAX_TEXT_BYTES;
use hexquant_qnn::files::DiskFolder;
use ureq::Agent;
use ureq::http::HeaderMap;
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use crate::terminal::note;

const MAX_REDIRECTS: usize = 10;
/// Only the Hub's own reply names the commit, and for a large file that reply is a redirect.
const COMMIT_HEADER: &str = "x-repo-commit";
/// A wait longer than this would look like a hang.
const QUIET_WAIT: Duration = Duration::from_secs(5);

struct Client(Agent);

pub fn open(id: &str, token: Option<&str>) -> Result<Hub> {
    let user_folder = env::home_dir().unwrap_or_default();
    let environment = Environment::read(&user_folder.to_string_lossy(), |name| env::var(name).ok());
    let client = Client::new(Duration::from_secs(environment.stall_seconds.into()));
    let token = token
        .map(Into::into)
        .or(environment.token)
        .or_else(|| fs::read_to_string(environment.token_path).ok());
    let cache = Cache {
        folder: DiskFolder::new(Path::new(&environment.cache)),
        offline: environment.offline,
    };
    let endpoint = environment.endpoint.as_deref();
    Hub::new(
        Box::new(client),
        endpoint,
        id,
        token.as_deref(),
        Some(cache),
    )
}

/// Trusts the certificates that the operating system does.
fn tls_config() -> TlsConfig {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    #[cfg(any(windows, target_vendor = "apple"))]
    let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
    #[cfg(not(any(windows, target_vendor = "apple")))]
    #[expect(
        deprecated,
        reason = "the provider that replaces it takes minutes longer to build"
    )]
    let tls =
        tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    tls.build()
}

fn header(headers: &HeaderMap, name: &str) -> Option<String> {
    let value = headers.get(name)?.to_str().ok()?;
    Some(value.to_owned())
}

impl Client {
    /// A request fails once the server has said nothing for as long as `stall`.
    fn new(stall: Duration) -> Self {
        let config = Agent::config_builder()
            .tls_config(tls_config())
            .user_agent(concat!("hexquant/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(stall))
            .timeout_per_read(Some(stall));
        Self(config.build().into())
    }

    /// Follows redirects by hand, because the library would take another port for the same server.
    fn fetch(
        &self,
        url: &str,
        range: &str,
        mut token: Option<&str>,
    ) -> std::result::Result<Response, Box<dyn std::error::Error>> {
        let mut url = Url::parse(url)?;
        let origin = url.origin();
        let mut headers = Vec::new();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.0.get(url.as_str()).header("range", range);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let mut response = request.call()?;
            let status = response.status();
            for name in response.headers().keys() {
                if (!status.is_redirection() || name == COMMIT_HEADER)
                    && let Some(value) = header(response.headers(), name.as_str())
                {
                    headers.push((name.to_string(), value));
                }
            }
            let location = if status.is_redirection() {
                header(response.headers(), "location")
            } else {
                None
            };
            let Some(location) = location else {
                let body = response
                    .body_mut()
                    .with_config()
                    .limit(MAX_TEXT_BYTES)
                    .read_to_vec()?;
                return Ok(Response {
                    status: status.as_u16(),
                    headers,
                    is_from_elsewhere: url.origin() != origin,
                    body,
                });
            };
            let next = url.join(&location)?;
            // The token is for the Hub alone.
            if next.origin() != url.origin() {
                token = None;
            }
            url = next;
        }
        Err("it is redirected without end".into())
    }
}

#[async_trait(?Send)]
impl Http for Client {
    async fn get(
        &self,
        url: &str,
        range: &str,
        token: Option<&str>,
    ) -> std::result::Result<Response, String> {
        self.fetch(url, range, token)
            .map_err(|cause| cause.to_string())
    }

    async fn sleep(&self, duration: Duration) {
        if duration > QUIET_WAIT {
            note(&format!(
                "The Hub asks us to wait for {} s.",
                duration.as_secs()
            ));
        }
        std::thread::sleep(duration);
    }
}
