//! Taking connections, with a limit on their number and on how long each may stall.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use super::config::{MOST_CONNECTIONS, PATIENCE};

type Signal = oneshot::Receiver<()>;

/// How long clients have to take the ends of their replies, once the engine has stopped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Takes connections until the sender of `accepting` is dropped, and closes the open ones soon after
/// that of `working` is.
pub(super) async fn listen(
    listener: TcpListener,
    routes: Router,
    mut accepting: Signal,
    working: Signal,
) {
    let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    let connections = GracefulShutdown::new();
    loop {
        let (stream, permit) = tokio::select! {
            accepted = accept(&listener, &permits) => accepted,
            _ = &mut accepting => break,
        };
        // Each token is sent at once.
        let _ = stream.set_nodelay(true);
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(PATIENCE));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .serve_connection(
                TokioIo::new(Box::pin(stream)),
                TowerToHyperService::new(routes.clone()),
            );
        let connection = connections.watch(connection);
        tokio::spawn(async move {
            // A connection fails when its client goes, and nobody is left to tell.
            let _ = connection.await;
            drop(permit);
        });
    }
    drop(listener);
    let closing = tokio::spawn(connections.shutdown());
    let _ = working.await;
    let _ = timeout(CLOSE_TIMEOUT, closing).await;
}

async fn accept(
    listener: &TcpListener,
    permits: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    loop {
        let permit = permits.clone().acquire_owned().await;
        match (listener.accept().await, permit) {
            (Ok((stream, _)), Ok(permit)) => return (stream, permit),
            // The process may be out of file handles until a connection closes.
            _ => sleep(Duration::from_millis(20)).await,
        }
    }
}
