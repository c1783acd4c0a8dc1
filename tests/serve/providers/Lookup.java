// Usage: URL TOKEN FLAG INDIVIDUAL...  Prints each individual's flag as a line of JSON.

import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.common.collect.ImmutableList;
import com.google.common.collect.ImmutableMap;
import dev.openfeature.contrib.providers.ofrep.OfrepProvider;
import dev.openfeature.contrib.providers.ofrep.OfrepProviderOptions;
import dev.openfeature.sdk.MutableContext;
import dev.openfeature.sdk.OpenFeatureAPI;
import java.time.Duration;
import java.util.Arrays;
import java.util.Map;

public class Lookup {
  public static void main(String[] arguments) throws Exception {
    var options = OfrepProviderOptions.builder()
        .baseUrl(arguments[0])
        .headers(ImmutableMap.of("Authorization", ImmutableList.of("Bearer " + arguments[1])))
        .requestTimeout(Duration.ofSeconds(60))
        .build();
    var api = OpenFeatureAPI.getInstance();
    api.setProviderAndWait(OfrepProvider.constructProvider(options));
    var json = new ObjectMapper();
    for (var individual : Arrays.copyOfRange(arguments, 3, arguments.length)) {
      var flag = api.getClient().getStringDetails(arguments[2], "default", new MutableContext(individual));
      var metadata = flag.getFlagMetadata().asUnmodifiableMap();
      System.out.println(json.writeValueAsString(Map.of("value", flag.getValue(), "metadata", metadata)));
    }
    System.exit(0); // The provider's threads would keep the process alive.
  }
}
