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
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use crate::terminal::note;

const MAX_REDIRECTS: usize = 10;
/// A wait longer than this would look like a hang.
const QUIET_WAIT: Duration = Duration::from_secs(5);

struct Client(Agent);

pub fn open(id: &str, token: Option<&str>) -> Result<Hub> {
    let user_folder = env::home_dir().unwrap_or_default();
    let environment = Environment::read(&user_folder.to_string_lossy(), |name| env::var(name).ok());
    let stall = Some(Duration::from_secs(environment.stall_seconds.into()));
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
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("hexquant/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(stall)
        .timeout_per_read(stall);
    let token = token
        .map(Into::into)
        .or(environment.token)
        .or_else(|| fs::read_to_string(environment.token_path).ok());
    let cache = Cache {
        folder: DiskFolder::new(Path::new(&environment.cache)),
        offline: environment.offline,
    };
    let client = Box::new(Client(config.build().into()));
    Hub::new(
        client,
        environment.endpoint.as_deref(),
        id,
        token.as_deref(),
        Some(cache),
    )
}

impl Client {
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
            let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            let status = response.status();
            // Only the Hub's own reply names the commit, and for a large file that is a redirect.
            let all = response
                .headers()
                .keys()
                .filter(|name| !status.is_redirection() || *name == "x-repo-commit");
            headers.extend(all.filter_map(|name| Some((name.to_string(), header(name.as_str())?))));
            let Some(location) = header("location").filter(|_| status.is_redirection()) else {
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
            token = token.filter(|_| next.origin() == url.origin());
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
