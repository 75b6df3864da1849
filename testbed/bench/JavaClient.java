import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Random;
import java.util.concurrent.Semaphore;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;

/**
 * Publishes to a topic and consumes it, with the client's default settings. For each line of input, it sends for that
 * many milliseconds, waits for every receipt and delivery, and prints how many messages there were.
 */
public class JavaClient {
  private static final int MESSAGE_SIZE = 1024;
  private static final int WINDOW = 20_000;

  /** Takes the service URL, the topic and the subscription. */
  public static void main(String[] args) throws Exception {
    Semaphore receipts = new Semaphore(WINDOW);
    Semaphore deliveries = new Semaphore(WINDOW);
    byte[] payload = new byte[MESSAGE_SIZE];
    new Random().nextBytes(payload);

    try (PulsarClient client = PulsarClient.builder().serviceUrl(args[0]).build()) {
      client.newConsumer().topic(args[1]).subscriptionName(args[2]).messageListener((consumer, message) -> {
        consumer.acknowledgeAsync(message);
        deliveries.release();
      }).subscribe();
      Producer<byte[]> producer = client.newProducer().topic(args[1]).create();

      BufferedReader orders = new BufferedReader(new InputStreamReader(System.in));
      for (String line = orders.readLine(); line != null; line = orders.readLine()) {
        long sent = 0;
        for (long end = System.nanoTime() + Long.parseLong(line) * 1_000_000; System.nanoTime() < end; sent++) {
          receipts.acquire();
          deliveries.acquire();
          producer.sendAsync(payload).whenComplete((id, error) -> {
            if (error != null) {
              error.printStackTrace();
              System.exit(1);
            }
            receipts.release();
          });
        }
        awaitAll(receipts);
        awaitAll(deliveries);
        System.out.println(sent);
      }
    }
  }

  private static void awaitAll(Semaphore window) throws InterruptedException {
    window.acquire(WINDOW);
    window.release(WINDOW);
  }
}
