//! How the binary gets its credentials and reaches AWS. Every server is on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use joiner_testkit::{free_port, moto};
use serde_json::json;

/// Answers every request with `body`, and passes on its head.
fn stub(body: String) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (sender, heads) = channel();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(head.join("\n"));
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        }
    });
    (url, heads)
}

/// A command that starts by asking EKS about its cluster. Returns all that it printed.
fn sweep(endpoint: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_joiner-aws"));
    command.args(["sweep", "--cluster-name=test", "--dry-run"]).env_clear().envs(variables.iter().copied());
    command.envs([("AWS_ENDPOINT_URL", endpoint), ("AWS_REGION", "us-east-1"), ("AWS_EC2_METADATA_DISABLED", "true")]);
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")];

#[test]
fn pod_identity_is_used_and_asked_again_when_its_credentials_expire() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "pod-token").unwrap();
    let credentials =
        json!({"AccessKeyId": "FROMPOD", "SecretAccessKey": "s", "Token": "t", "Expiration": "2020-01-01T00:00:00Z"});
    let (agent, asked) = stub(credentials.to_string());
    let (aws, requests) = stub("{}".into());
    let variables = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*agent),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token.path().to_str().unwrap()),
    ];
    sweep(&aws, &variables);
    assert!(requests.try_recv().unwrap().contains("Credential=FROMPOD/"));
    assert!(asked.try_iter().last().unwrap().contains("pod-token"));
    let Some((_server, port)) = moto(&[]) else { return };
    assert_eq!(sweep(&format!("http://127.0.0.1:{port}"), &variables), "There is nothing to remove.\n");
    assert!(asked.try_iter().count() > 1);
}

#[test]
fn a_web_identity_is_exchanged_for_the_roles_credentials() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "web-token").unwrap();
    let credentials = "<Credentials><AccessKeyId>FROMSTS</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>";
    let action = "AssumeRoleWithWebIdentity";
    let (aws, requests) =
        stub(format!("<{action}Response><{action}Result>{credentials}</{action}Result></{action}Response>"));
    sweep(
        &aws,
        &[
            ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/joiner"),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", token.path().to_str().unwrap()),
        ],
    );
    assert!(
        requests.try_iter().any(|head| head.starts_with("GET /clusters/test") && head.contains("Credential=FROMSTS/"))
    );
}

#[test]
fn a_proxy_is_used_except_for_the_hosts_that_are_exempt() {
    let (proxy, proxied) = stub("{}".into());
    let (aws, direct) = stub("{}".into());
    sweep(&aws, &[KEYS[0], KEYS[1], ("HTTP_PROXY", &proxy)]);
    assert!(proxied.try_recv().unwrap().starts_with(&format!("GET {aws}/clusters/test")) && direct.try_recv().is_err());
    sweep(&aws, &[KEYS[0], KEYS[1], ("HTTP_PROXY", &proxy), ("NO_PROXY", "127.0.0.1")]);
    assert!(direct.try_recv().unwrap().contains("karpenter.sh-joiner") && proxied.try_recv().is_err());
}

#[test]
fn a_private_authority_is_trusted_only_when_it_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let bundle = folder.path().join("crt");
    let key = folder.path().join("key");
    std::fs::write(&bundle, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let Some((_server, port)) = moto(&["-c".as_ref(), &bundle, "-k".as_ref(), &key]) else { return };
    let endpoint = format!("https://127.0.0.1:{port}");
    assert!(sweep(&endpoint, &KEYS).contains("NoAnswer"));
    assert_eq!(
        sweep(&endpoint, &[KEYS[0], KEYS[1], ("AWS_CA_BUNDLE", bundle.to_str().unwrap())]),
        "There is nothing to remove.\n"
    );
}

#[test]
fn a_wildcard_exempts_a_domain_from_the_proxy() {
    let (proxy, proxied) = stub("{}".into());
    let (aws, direct) = stub("{}".into());
    let aws = aws.replace("127.0.0.1", "localhost");
    sweep(&aws, &[KEYS[0], KEYS[1], ("HTTP_PROXY", &proxy), ("NO_PROXY", "*.invalid")]);
    assert!(proxied.try_recv().is_ok() && direct.try_recv().is_err());
    sweep(&aws, &[KEYS[0], KEYS[1], ("HTTP_PROXY", &proxy), ("NO_PROXY", "*.invalid, *.localhost")]);
    assert!(direct.try_recv().is_ok() && proxied.try_recv().is_err());
}

#[test]
fn an_error_keeps_its_root_cause() {
    let missing =
        [("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/joiner"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "/no/token")];
    let printed = sweep(&stub("{}".into()).0, &missing);
    assert!(printed.contains("No such file or directory"), "{printed}");
    let printed = sweep(&format!("http://127.0.0.1:{}", free_port()), &KEYS);
    assert!(printed.contains("Connection refused (os error"), "{printed}");
}

#[test]
fn a_call_to_a_silent_service_ends() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let printed = sweep(&format!("http://{}", silent.local_addr().unwrap()), &KEYS);
    assert!(printed.contains("timeout") && printed.contains("10s"), "{printed}");
}
