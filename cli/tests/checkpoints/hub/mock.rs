//! A stand-in for the Hub on the loopback address, with one model.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

pub const NAME: &str = "owner/tiny";

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// A request without it is refused.
    pub token: Option<String>,
    /// The next large file ends after this many bytes.
    pub cut: Option<usize>,
    /// Such as `GET /path bytes=10-`.
    pub requests: Vec<String>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let (shared, own) = (state.clone(), endpoint.clone());
        thread::spawn(move || {
            listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap(), &own))
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }
}

impl State {
    /// As on the Hub, a file of weights is a redirect to a store, which knows it by its hash.
    fn answer(&mut self, mut stream: TcpStream, endpoint: &str) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let lines: Vec<String> = lines.collect();
        let header = |wanted: &str| {
            let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
            headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
        };
        let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
        self.requests.push(format!("{method} {path} {}", header("range").unwrap_or_default()));

        let hash = |bytes: &[u8]| format!("{:x}", Sha256::digest(bytes));
        let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let file = decoded.strip_prefix(&format!("/{NAME}/resolve/{}/", self.commit));
        let file = file.and_then(|name| self.files.get(name));
        let stored = self.files.values().find(|bytes| path == format!("/store/{}", hash(bytes)));
        let is_listing =
            ["main", &self.commit].iter().any(|at| path == format!("/api/models/{NAME}/revision/{at}"));
        let is_allowed = self
            .token
            .as_ref()
            .is_none_or(|token| header("authorization") == Some(&format!("Bearer {token}")));
        let (status, headers, body) = match (file, stored) {
            (_, Some(bytes)) => {
                match header("range").map(|range| range[6..range.len() - 1].parse::<usize>().unwrap()) {
                    Some(start) => (206, String::new(), bytes[start..].to_vec()),
                    None => (200, String::new(), bytes.clone()),
                }
            }
            _ if !is_allowed => (401, String::new(), Vec::new()),
            (Some(bytes), _) if path.ends_with(".safetensors") => {
                let (hash, size) = (hash(bytes), bytes.len());
                let location = format!("Location: {endpoint}/store/{hash}\r\n");
                (302, format!("{location}X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {size}\r\n"), Vec::new())
            }
            (Some(bytes), _) => (200, format!("ETag: W/\"{}\"\r\n", hash(bytes)), bytes.clone()),
            _ if is_listing => {
                let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
                (
                    200,
                    String::new(),
                    json!({"sha": self.commit, "siblings": siblings}).to_string().into_bytes(),
                )
            }
            _ => (404, String::new(), Vec::new()),
        };
        let sent = match method {
            "HEAD" => 0,
            _ => stored.and_then(|_| self.cut.take()).unwrap_or(body.len()),
        };
        let head = format!(
            "HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
    }
}
