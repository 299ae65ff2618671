//! An API server on loopback whose every answer a test writes by hand.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use kube::Config;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::Api;

/// Waits generously: the limit is there to end a hang, not to measure.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), work).await.expect("gave up waiting")
}

pub struct Server {
    pub api: Api,
    requests: UnboundedReceiver<Request>,
}

/// The client hears nothing, and its connection stays open, until the test answers.
pub struct Request {
    /// The method and the path, with a space between.
    pub line: String,
    pub body: Value,
    /// Connections are numbered in the order in which they were made.
    pub connection: usize,
    pub arrived: Instant,
    socket: TcpStream,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = unbounded_channel();
        std::thread::spawn(move || {
            for (connection, socket) in listener.incoming().flatten().enumerate() {
                let sender = sender.clone();
                std::thread::spawn(move || read_requests(connection, &socket, &sender));
            }
        });
        Self { api: Api::new(Config::new(url.parse().unwrap())).unwrap(), requests }
    }

    pub async fn next(&mut self) -> Request {
        soon(self.requests.recv()).await.unwrap()
    }

    /// The next request, whose line must hold `text`.
    pub async fn expect(&mut self, text: &str) -> Request {
        let request = self.next().await;
        assert!(request.line.contains(text), "expected {text}, and got {}", request.line);
        request
    }
}

fn read_requests(connection: usize, socket: &TcpStream, sender: &UnboundedSender<Request>) -> Option<()> {
    let mut reader = BufReader::new(socket);
    loop {
        let head: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let line = head.first()?.trim_end_matches(" HTTP/1.1").to_owned();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body).ok()?;
        let body = serde_json::from_slice(&body).unwrap_or_default();
        sender
            .send(Request { line, body, connection, arrived: Instant::now(), socket: socket.try_clone().ok()? })
            .ok()?;
    }
}

impl Request {
    fn write(&self, text: &str) {
        // The client may have given up.
        let _ = (&self.socket).write_all(text.as_bytes());
    }

    pub fn answer(&self, code: u16, body: &Value) {
        let body = body.to_string();
        self.write(&format!("HTTP/1.1 {code} \r\ncontent-length: {}\r\n\r\n{body}", body.len()));
    }

    pub fn throttle(&self, seconds: u64) {
        self.write(&format!("HTTP/1.1 429 \r\nretry-after: {seconds}\r\ncontent-length: 0\r\n\r\n"));
    }

    pub fn start_stream(&self) {
        self.write("HTTP/1.1 200 \r\ntransfer-encoding: chunked\r\n\r\n");
    }

    /// An empty chunk ends the stream.
    pub fn send_chunk(&self, text: &str) {
        self.write(&format!("{:x}\r\n{text}\r\n", text.len()));
    }

    pub fn hang_up(&self) {
        self.socket.shutdown(Shutdown::Both).unwrap();
    }
}
