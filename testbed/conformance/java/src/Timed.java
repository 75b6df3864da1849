import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;

/** The producer that failover-time measures. Its client has the default settings. */
final class Timed extends Checks {
    /** Sends numbers until the file STOP exists, and writes to RECEIPTS when each was sent and had its receipt. */
    public void produce() throws Exception {
        PrintStream receipts = keep(new PrintStream(given("RECEIPTS")));
        PulsarClient client = keep(PulsarClient.builder().serviceUrl(given("ALL_PULSAR")).build());
        Producer<String> producer = client.newProducer(Schema.STRING).topic(given("TOPIC")).create();
        List<CompletableFuture<Void>> noted = new ArrayList<>();
        while (!Files.exists(Path.of(given("STOP")))) {
            long sent = System.currentTimeMillis();
            noted.add(producer.sendAsync(Integer.toString(noted.size())).thenRun(() -> receipts.println(sent + " " + System.currentTimeMillis())));
            Thread.sleep(10);
        }
        CompletableFuture.allOf(noted.toArray(CompletableFuture<?>[]::new)).get();
    }
}
