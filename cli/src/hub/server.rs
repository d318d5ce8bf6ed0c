//! The three requests that fetch a model.
//!
//! `hf-hub` keeps the cache, but does not make these. Its light client (0.5) trusts only the certificates that
//! were built into it, and fails on mirrors that describe a file only in answer to HEAD. Its other one (1.0) brings
//! 200 crates.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lowbit_formats::checkpoint::printable;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Name;
use crate::text::progress_bar;

const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
const TO_CONNECT: Duration = Duration::from_secs(15);
/// How long a server may be silent. A mirror may first have to fetch the file itself.
const TO_ANSWER: Duration = Duration::from_secs(120);
const MOST_REDIRECTS: usize = 10;

pub struct Server {
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct RemoteFile {
    /// The name of its blob.
    pub etag: String,
    url: String,
    bytes: u64,
}

impl Server {
    /// The agent takes its proxy from the environment.
    #[allow(deprecated, reason = "the provider that replaces ring is a large C library")]
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("lowbit/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(TO_CONNECT))
            .timeout_per_read(Some(TO_ANSWER));
        Self { endpoint: endpoint.trim_end_matches('/').to_owned(), token, agent: config.build().into() }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn list(&self, name: &Name) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!(
            "{}/api/models/{}/revision/{}",
            self.endpoint,
            name.id,
            name.revision.replace('/', "%2F")
        );
        let text = self.call(self.agent.get(url))?.body_mut().read_to_vec()?;
        let info: Info = serde_json::from_slice(&text).context("the answer is not a list of files")?;
        ensure!(is_hash(&info.sha), "the server calls the commit `{}`, which is no hash", info.sha);
        Ok(Listing {
            commit: info.sha,
            files: info.siblings.into_iter().map(|file| file.rfilename).collect(),
        })
    }

    /// A large file's answer is a redirect to its store, with headers that describe the file.
    pub fn describe(&self, name: &Name, commit: &str, file: &str) -> Result<RemoteFile> {
        let url =
            format!("{}/{}/resolve/{commit}/{}", self.endpoint, name.id, utf8_percent_encode(file, IN_PATH));
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let mut next = url.clone();
        for _ in 0..MOST_REDIRECTS {
            let response = self.call(self.agent.head(&next).config().max_redirects(0).build())?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                next = format!("{origin}{path}");
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag")).context("the server gave no ETag")?;
            let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
            ensure!(is_hash(&etag), "the server's ETag is `{etag}`, which is no hash");
            let size = header("x-linked-size")
                .or(header("content-length").filter(|_| response.status().is_success()));
            let bytes = size.and_then(|size| size.parse().ok()).context("the server gave no size")?;
            return Ok(RemoteFile { etag, url, bytes });
        }
        bail!("the server redirects without end")
    }

    /// Completes the file at `partial`, of which an earlier try may have left the start.
    pub fn download(&self, remote: &RemoteFile, label: &str, partial: &Path) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(partial)?;
        let mut had = file.metadata()?.len();
        let mut request = self.agent.get(&remote.url);
        if (1..remote.bytes).contains(&had) {
            request = request.header("Range", format!("bytes={had}-"));
        }
        let response = self.call(request)?;
        if response.status() != StatusCode::PARTIAL_CONTENT || had >= remote.bytes {
            file.set_len(0)?;
            had = 0;
        }
        let bar =
            progress_bar(remote.bytes).with_position(had).with_message(format!("{} ", printable(label)));
        // One byte more than is due shows a body that is too long.
        let mut body =
            bar.wrap_read(response.into_body().into_reader().take((remote.bytes - had).saturating_add(1)));
        const AGAIN: &str = "the download stopped; run the command again to resume it";
        let total = had + io::copy(&mut body, &mut file).context(AGAIN)?;
        ensure!(total == remote.bytes, "{total} bytes came, and not {}: {AGAIN}", remote.bytes);
        Ok(file.sync_all()?)
    }

    fn call(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let mut request = request.header("Accept-Encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call()?;
        match response.status().as_u16() {
            // The Hub does not tell a private model from an absent one.
            status @ (401 | 403 | 404) => bail!(
                "the server answered {status}; check the name, and for a private or gated model, that HF_TOKEN has access"
            ),
            400.. => bail!("the server answered {}", response.status()),
            _ => Ok(response),
        }
    }
}

/// These become the names of files.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
